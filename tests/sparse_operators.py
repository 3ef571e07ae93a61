"""Every operator on sparse tensors, native and through spconv's interface, in one form."""

import torch
from torch import nn

import voxtile as vt
import voxtile.spconv.pytorch as replacement


class Apply(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def _even(x):
    return vt.prune(x, x.coords[:, -1] % 2 == 0)


def _sample(x):
    return vt.sample_voxels(x, x.coords[:, 1:].double() + 0.75, x.coords[:, 0])


def _native(c, axes, window):
    def conv(kind, *geometry, **options):
        return getattr(vt.nn, kind)(c, c, *geometry, ndim=axes, **options)

    def there_and_back(x, down, up):
        return up(down(x), x)

    return {
        "submanifold": lambda: conv("SubmanifoldConv"),
        "pointwise": lambda: conv("SubmanifoldConv", 1),
        "grouped": lambda: conv("SubmanifoldConv", groups=2),
        "depthwise": lambda: conv("SubmanifoldConv", groups=c),
        "strided": lambda: conv("SparseConv", *window),
        "transposed": lambda: conv("SparseConvTranspose", *window),
        "inverse": lambda: Apply(
            there_and_back, conv("SparseConv", *window), conv("SparseInverseConv", *window)
        ),
        "norm": lambda: vt.nn.Sequential(conv("SubmanifoldConv"), nn.BatchNorm1d(c)),
        "linear": lambda: vt.nn.Linear(c, c),
        "max pool": lambda: vt.nn.SparseMaxPool(*window),
        "mean pool": lambda: vt.nn.SparseAvgPool(*window),
        "unpool": lambda: vt.nn.SparseUnpool(*window),
        "global max": lambda: vt.nn.GlobalPool("max"),
        "global mean": lambda: vt.nn.GlobalPool("mean"),
        "add": lambda: Apply(lambda x: vt.sparse_add(x, _even(x))),
        "cat": lambda: Apply(lambda x: vt.sparse_cat(x, _even(x))),
        "prune": lambda: Apply(_even),
        "sample": lambda: Apply(_sample),
        "dense": lambda: Apply(vt.SparseTensor.dense),
    }


def _spconv(c, axes, window, spconv):
    def layer(kind, *arguments, **options):
        return getattr(spconv, f"{kind}{axes}d")(*arguments, **options)

    return {
        "submanifold": lambda: layer("SubMConv", c, c, 3),
        "pointwise": lambda: layer("SubMConv", c, c, 1),
        "strided": lambda: layer("SparseConv", c, c, *window),
        "transposed": lambda: layer("SparseConvTranspose", c, c, *window),
        "inverse": lambda: spconv.SparseSequential(
            layer("SparseConv", c, c, *window, indice_key="key"),
            layer("SparseInverseConv", c, c, window[0], "key"),
        ),
        "norm": lambda: spconv.SparseSequential(layer("SubMConv", c, c, 3), nn.BatchNorm1d(c)),
        "max pool": lambda: layer("SparseMaxPool", *window),
        "mean pool": lambda: layer("SparseAvgPool", *window),
        "global max": spconv.SparseGlobalMaxPool,
        "global mean": spconv.SparseGlobalAvgPool,
        "add": lambda: Apply(lambda x: spconv.functional.sparse_add(x, x)),
        "dense": spconv.ToDense,
    }


NAMES = [f"native {name}" for name in _native(1, 1, ())]
NAMES += [f"spconv {name}" for name in _spconv(1, 1, (), replacement)]
# Their rows depend only on the sites nearby.
LOCAL = [name for name in NAMES if name.split()[1] not in ("norm", "global", "dense")]


class Operator(nn.Module):
    """Gives a plain tensor. `tensor` makes its input. The weights depend only on the arguments."""

    def __init__(self, name, channels=16, axes=3, window=(3, 2, 1), spconv=replacement):
        super().__init__()
        interface, kind = name.split(maxsplit=1)
        table, self.tensor = _native(channels, axes, window), vt.SparseTensor
        if interface == "spconv":
            table, self.tensor = _spconv(channels, axes, window, spconv), spconv.SparseConvTensor
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            self.layer = table[kind]()

    def forward(self, x):
        out = self.layer(x)
        return getattr(out, "features", out)

    def train_on(self, x, view=torch.clone):
        """The output and all gradients, for an upstream gradient that only its shape decides."""
        out = self(x)
        rows, columns = (torch.arange(n, device=out.device) for n in (len(out), out.shape[-1]))
        grad = (rows.view(-1, *[1] * (out.dim() - 1)) % 5 - columns % 3).to(out.dtype)
        leaves = [x.features, *self.parameters()]
        return [out.detach(), *torch.autograd.grad(out, leaves, view(grad.expand_as(out)))]

    def train_at(self, features, *sites, view=torch.clone):
        return self.train_on(self.tensor(view(features).detach().requires_grad_(), *sites), view)
