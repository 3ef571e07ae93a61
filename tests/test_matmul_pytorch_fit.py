"""Products with the rest of PyTorch: its own samples, modules, autocast, compile and transforms."""

import copy

import pytest
import torch
from opinfo import samples
from product_oracle import error, ternary
from torch import nn

import voxtile as vt

pytestmark = pytest.mark.usefixtures("eager_kernels")


def test_opinfo_samples(backend):
    cases = samples("matmul", "", backend.device)
    assert cases
    for case in cases:
        inputs = case.input, *case.args
        out, exact = vt.matmul(*inputs), torch.matmul(*(t.double() for t in inputs))
        grad = torch.randn_like(out)
        found = out, *torch.autograd.grad(out, inputs, grad)
        expected = exact.float(), *torch.autograd.grad(exact, inputs, grad.double())
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    backend.assert_ran("product_tiles")


def twins(device):
    """Pairs of our module and PyTorch's, with the same weights."""
    pairs = [
        (vt.nn.Linear(11, 7), nn.Linear(11, 7)),
        (vt.nn.Linear(11, 7, bias=False), nn.Linear(11, 7, bias=False)),
        (vt.nn.MLP(11, 19, 7), nn.Sequential(nn.Linear(11, 19), nn.ReLU(), nn.Linear(19, 7))),
        (vt.nn.MLP(11, 19, 7, activation=None), nn.Sequential(nn.Linear(11, 19), nn.Linear(19, 7))),
    ]
    for ours, theirs in pairs:
        for parameter in theirs.parameters():
            parameter.data = ternary(parameter.shape, torch.float32, "cpu").clone()
        ours.load_state_dict(theirs.state_dict())
        theirs.load_state_dict(copy.deepcopy(ours).state_dict())
        yield ours.to(device), theirs.to(device)


@pytest.mark.parametrize("low", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["dense", "batched", "vector", "sparse", "no sites"])
def test_modules_match_pytorch(backend, kind, low):
    backend.require(low)
    shape = {"batched": (2, 3, 11), "vector": (11,), "no sites": (0, 11)}.get(kind, (6, 11))
    x = ternary(shape, torch.float32, backend.device).requires_grad_()
    for ours, theirs in twins(backend.device):
        with torch.autocast(x.device.type, low, enabled=low is not None):
            if kind in ("sparse", "no sites"):
                coords = torch.zeros(len(x), 2, dtype=torch.int32, device=x.device)
                out = vt.nn.Sequential(ours)(vt.SparseTensor(x, coords, (1,), 1)).features
            else:
                out = ours(x)
            expected = theirs(x)
        torch.testing.assert_close(out, expected, rtol=0, atol=0)
        grads = (
            torch.autograd.grad(y.sum(), [x, *layer.parameters()])
            for y, layer in ((out, ours), (expected, theirs))
        )
        torch.testing.assert_close(*grads, rtol=0, atol=0)
    if kind != "no sites":
        backend.assert_ran("product_tiles", "chain_tiles")


def test_a_backward_pass_inside_autocast_keeps_its_dtype(backend):
    matrices = [torch.randn(9, 9, device=backend.device, requires_grad=True) for _ in range(3)]
    out = vt.matmul_chain(*matrices)
    with torch.autocast(backend.device.type):
        (grad,) = torch.autograd.grad(out.sum(), matrices[0])
    assert (
        error(grad, (matrices[1].double() @ matrices[2].double()).detach().sum(1).expand(9, 9))
        < 1e-6
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_opcheck(device, dtype):
    def tensor(*shape, storage="rows"):
        return ternary(shape, dtype, device, storage).requires_grad_()

    ops, a, b0 = torch.ops.voxtile, tensor(2, 5, 3), tensor(3, 7, storage="columns")
    chain = a, b0, tensor(2, 7, 4), tensor(7), tensor(5, 1)
    torch.library.opcheck(ops.matmul.default, (a, b0, tensor(7), True, False))
    torch.library.opcheck(ops.matmul.default, (tensor(5, 3), b0, None, False, True))
    torch.library.opcheck(
        ops.matmul.default, (a.to(torch.int8), b0.to(torch.int8), None, False, False)
    )
    torch.library.opcheck(ops.matmul_chain.default, (*chain, tensor(4), True, False))
    backward = (t.detach() for t in (tensor(2, 5, 4), *chain))
    torch.library.opcheck(ops.matmul_chain_backward.default, (*backward, True, False, [True] * 5))


def test_compiles_whole_and_once_for_all_shapes(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    _, (linear, _), (mlp, _), _ = twins(device)

    def model(x, keys):
        with torch.autocast(device.type, torch.float16):
            scores = vt.matmul(x, keys, bias=keys[:, :1], activation="relu")
            return scores, vt.matmul_chain(x, keys, keys.mT, add1=x), linear(x) + mlp(x)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for batch, rows, count in (2, 6, 9), (3, 5, 16), (4, 12, 3):
        shapes = (batch, rows, 11), (batch, 11, count)
        inputs = [
            ternary(shape, torch.float32, device).clone().requires_grad_() for shape in shapes
        ]
        outs = compiled(*inputs), model(*inputs)
        assert all(map(torch.equal, *outs))
        tracked = [*inputs, *mlp.parameters(), linear.weight]
        grads = (torch.autograd.grad(sum(y.float().sum() for y in out), tracked) for out in outs)
        assert all(map(torch.equal, *grads))
    assert counter.frame_count == 1


def test_a_compiled_chain_does_not_keep_its_intermediate(device):
    torch._dynamo.reset()
    compiled, saved = torch.compile(vt.nn.MLP(3, 40, 2).to(device), backend="aot_eager"), []
    x = torch.randn(50, 3, device=device)
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        compiled(x)
    assert max(saved) == 50 * 3


def test_function_transforms_meta_tensors_and_export(device):
    x = ternary((3, 2, 11), torch.float32, device).clone()
    for ours, theirs in twins(device):
        for transform in torch.vmap, torch.func.jacrev, torch.func.jacfwd:
            assert torch.equal(transform(ours)(x), transform(theirs)(x))
        assert torch.equal(torch.export.export(ours, (x,)).module()(x), theirs(x))
        assert ours.to("meta")(x.to("meta")).shape == (3, 2, 7)
