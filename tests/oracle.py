"""Dense convolution in float64, and seeded inputs. Nothing here uses voxtile's geometry."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import voxtile as vt

KINDS = "submanifold", "strided", "transposed", "inverse"
# Relative error in the 2-norm. For half types, about one rounding of the result.
TOLERANCE = {torch.float64: 1e-13, torch.float32: 5e-7, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def assert_near(actual, expected, dtype, roundings=1):
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected.cpu()).norm()
    assert error <= roundings * TOLERANCE[dtype] * expected.norm()


def _conv(dense, weight, stride, padding, dilation):
    """Dense convolution in 1 to 4 dimensions, with weight [Co, Ci, *kernel]."""
    if len(stride) < 4:
        conv = (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1]
        return conv(dense, weight, None, stride, padding, dilation)
    dense = F.pad(dense, (0, 0) * 3 + (padding[0],) * 2)
    span = (weight.shape[2] - 1) * dilation[0] + 1
    windows = dense.unfold(2, span, stride[0])[..., :: dilation[0]].movedim(-1, 3).movedim(2, 1)
    rest = stride[1:], padding[1:], dilation[1:]
    out = _conv(windows.flatten(2, 3).flatten(0, 1), weight.flatten(1, 2), *rest)
    return out.unflatten(0, windows.shape[:2]).movedim(1, 2)


def to_dense(features, coords, shape, batch_size):
    dense = features.new_zeros(batch_size, *shape, features.shape[1])
    return dense.index_put(coords.long().unbind(1), features, accumulate=True).movedim(-1, 1)


def at_sites(dense, coords):
    return dense.movedim(1, -1)[coords.long().unbind(1)]


def lowest_rows(coords):
    first = {}
    return torch.tensor(
        [first.setdefault(tuple(site), row) for row, site in enumerate(coords.tolist())],
        dtype=torch.long,
    )


def random_coords(count, shape, batch_size, duplicates=0):
    grid = (batch_size, *shape)
    keys = torch.randperm(math.prod(grid))[:count]
    keys = torch.cat([keys, keys[torch.randint(len(keys), (duplicates,))]]) if duplicates else keys
    return torch.stack(torch.unravel_index(keys[torch.randperm(len(keys))], grid), dim=1)


def random_tensor(count, shape, channels, device, dtype=torch.float32, batch_size=1, duplicates=0):
    coords = random_coords(count, shape, batch_size, duplicates)
    features = torch.randn(len(coords), channels).to(device, dtype)
    return vt.SparseTensor(features, coords.to(device), shape, batch_size)


def sparse(sites, features, shape, device, batch_size=1):
    """A one-channel tensor from lists."""
    features = torch.tensor(features, dtype=torch.float32, device=device)[:, None]
    return vt.SparseTensor(features, torch.tensor(sites, device=device), shape, batch_size)


@dataclass(frozen=True)
class Layer:
    """A convolution between a fine grid of `shape` and a coarse one."""

    kind: str
    shape: tuple
    kernel: tuple
    stride: tuple
    padding: tuple
    dilation: tuple

    @staticmethod
    def usual(kind, size=7):
        stride = 1 if kind == "submanifold" else 2
        return Layer(kind, (size,) * 3, (3,) * 3, (stride,) * 3, (1,) * 3, (1,) * 3)

    @staticmethod
    def random(kind, seed):
        rng = random.Random(f"{kind}{seed}")
        ndim = seed % 4 + 1
        axes = []
        for _ in range(ndim):
            largest = (7, 5, 4, 3)[ndim - 1]
            k, d = rng.randint(1, largest), rng.choice([1, 1, 2, 3] if ndim < 4 else [1, 2])
            s, p = rng.randint(1, 3), rng.randint(0, 2)
            if kind == "submanifold":
                k |= 1
                s, p = 1, k // 2 * d
            n = max(d * (k - 1) + 1 - 2 * p, 1) + rng.randint(1, (60, 12, 6, 3)[ndim - 1])
            axes.append((n, k, s, p, d))
        return Layer(kind, *zip(*axes, strict=True))

    @property
    def goes_up(self):
        return self.kind in ("transposed", "inverse")

    @property
    def input_shape(self):
        if not self.goes_up:
            return self.shape
        return self._down(torch.zeros(1, 1, *self.shape), torch.zeros(1, 1, *self.kernel)).shape[2:]

    def _down(self, dense, weight):
        return _conv(dense, weight, self.stride, self.padding, self.dilation)

    def dense(self, dense, weight):
        """The layer on a dense tensor. A transposed convolution is a convolution's adjoint."""
        if not self.goes_up:
            return self._down(dense, weight.movedim(-1, 1))
        fine = dense.new_zeros(len(dense), len(weight), *self.shape, requires_grad=True)
        coarse = self._down(fine, weight.movedim(-1, 0))
        return torch.autograd.grad(coarse, fine, dense, create_graph=True)[0]

    def expected(self, features, coords, batch_size, weight, onto_coords=None):
        """The output's features and coords, from float64 tensors on the CPU."""
        grid = self.input_shape, batch_size
        if self.kind == "submanifold":
            lowest = lowest_rows(coords)
            kept = features * (lowest == torch.arange(len(coords)))[:, None]
            out = at_sites(self.dense(to_dense(kept, coords, *grid), weight), coords)
            centre = weight.flatten(1, -2)[:, math.prod(self.kernel) // 2]
            return out + (features - features[lowest]) @ centre.T, coords
        if onto_coords is None:
            occupied = to_dense(features.new_ones(len(coords), 1), coords, *grid)
            onto_coords = self.dense(occupied, weight.new_ones(1, *self.kernel, 1))[:, 0].nonzero()
        out = self.dense(to_dense(features, coords, *grid), weight)
        return at_sites(out, onto_coords), onto_coords

    def run(self, x, weight, bias=None, onto=None, **keywords):
        keywords["dilation"] = self.dilation
        if self.kind == "submanifold":
            return vt.submanifold_conv(x, weight, bias, **keywords)
        if self.kind == "strided":
            return vt.sparse_conv(x, weight, bias, self.stride, self.padding, **keywords)
        if self.kind == "transposed":
            axes = zip(
                self.shape, self.kernel, self.stride, self.padding, self.dilation, strict=True
            )
            keywords["output_padding"] = [
                (n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes
            ]
        return vt.sparse_conv_transpose(
            x, weight, bias, self.stride, self.padding, onto, **keywords
        )

    def inputs(self, device, dtype, inputs, outputs, count=90, duplicates=0):
        """A random input, weight and bias, and sites to land on for the inverse convolution."""
        x = random_tensor(count, self.input_shape, inputs, device, dtype, 2, duplicates)
        weight = torch.randn(outputs, *self.kernel, inputs) / math.sqrt(inputs)
        onto = None
        if self.kind == "inverse":
            onto = random_tensor(count, self.shape, 1, device, dtype, 2, duplicates)
        return x, weight.to(device, dtype), torch.randn(outputs).to(device, dtype), onto


def exact(tensor):
    return tensor.detach().cpu().double().requires_grad_()


def ungrouped(weight, groups):
    """The full weight that does the same: zero between channels of different groups."""
    blocks = weight.unflatten(0, (groups, -1))
    return (
        torch.einsum("go...i,gh->go...hi", blocks, torch.eye(groups).double())
        .flatten(-2)
        .flatten(0, 1)
    )


def check_layer(layer, device, dtype, inputs, outputs, count=90, duplicates=0, groups=1):
    """Sites, values and all gradients of one layer against the oracle."""
    x, weight, bias, onto = layer.inputs(device, dtype, inputs, outputs, count, duplicates)
    weight = weight[..., : inputs // groups].contiguous()
    leaves = [tensor.requires_grad_() for tensor in (x.features, weight, bias)]
    out = layer.run(x, weight, bias, onto, groups=groups)
    grad = torch.randn_like(out.features)
    grads = torch.autograd.grad(out.features, leaves, grad)

    twins = [exact(leaf) for leaf in leaves]
    onto_coords = onto and onto.coords.cpu()
    full = ungrouped(twins[1], groups)
    values, coords = layer.expected(twins[0], x.coords.cpu(), 2, full, onto_coords)
    values = values + twins[2]
    expected = torch.autograd.grad(values, twins, grad.cpu().double())
    assert torch.equal(out.coords.cpu(), coords)
    for ours, theirs in zip((out.features, *grads), (values, *expected), strict=True):
        assert ours.dtype == dtype
        assert_near(ours, theirs.detach(), dtype)


def check_backend(layer, backend, dtype, *sizes, **counts):
    """`check_layer`, with proof of which path ran."""
    backend.require(dtype)
    check_layer(layer, backend.device, dtype, *sizes, **counts)
    groups = counts.get("groups", 1)
    if groups > 1 and sizes[:2] == (groups, groups):
        narrow = "weigh_tiles" if layer.kind == "submanifold" else "reduce_neighbours"
        weigh = narrow if groups * dtype.itemsize % 512 else "weigh_wide_rows"
        tables, products = ["find_neighbours"], [weigh, "multiply_pairs"]
    elif layer.kind == "submanifold" and max(layer.kernel) == groups == 1:
        tables, products = [], ["product_tiles"]
    else:
        tables, products = ["find_neighbours"], ["gather_tiles", "multiply_pairs"]
    backend.assert_ran(*tables, *products * (dtype != torch.float64))
