"""Pad and ReLU with the rest of PyTorch: its own samples, autocast, compile and transforms."""

import pytest
import torch
import torch.nn.functional as F
from opinfo import samples
from pad_oracle import MODES, relaid, same_bits, small_integers

import voxtile as vt

TORCH_MODES = ["constant", "replicate", "reflect", "circular"]


@pytest.mark.parametrize("variant", [*TORCH_MODES, "replicate_negative", "relu"])
def test_opinfo_samples(backend, variant):
    relu = variant == "relu"
    name, ours, theirs = ("relu", vt.relu, F.relu) if relu else ("pad", vt.pad, F.pad)
    cases = samples(f"nn.functional.{name}", "" if relu else variant, backend.device)
    assert cases
    for case in cases:
        x = torch.stack([case.input] * 2, -1)[..., 0] if relu else case.input  # with gaps
        out, expected = (f(x, *case.args, **case.kwargs) for f in (ours, theirs))
        assert same_bits(out, expected)
        grad = small_integers(out.shape, out.dtype, out.device)
        assert torch.equal(*(torch.autograd.grad(y, x, grad)[0] for y in (out, expected)))
    backend.assert_ran("relu_tiles" if relu else "pad_tiles")


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(backend, low):
    for dtype, mode in (torch.float16, "replicate"), (torch.float32, "reflect"):
        x = torch.randn(2, 3, 4, dtype=dtype, device=backend.device)
        expected = F.pad(torch.cat([x, x]), (1, 2), mode).relu()
        with torch.autocast(backend.device.type, low):
            assert same_bits(vt.relu(vt.pad(x, (1, 2), mode, history=x)), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels last", "stepped"])
def test_opcheck(device, layout):
    def tensor(*shape):
        return relaid(torch.randn(shape, device=device), layout).requires_grad_()

    ops, rule = torch.ops.voxtile, ([1, 2, 2, -1], ["reflect", "constant"])
    x, fill = tensor(2, 3, 4, 5), torch.ones((), device=device, requires_grad=True)
    torch.library.opcheck(ops.pad.default, (x, None, None, 1.5, *rule, 0))
    torch.library.opcheck(ops.pad.default, (x, tensor(2, 3, 2, 5), fill, 0, *rule, 2))
    torch.library.opcheck(ops.pad_backward.default, (x, *rule))
    torch.library.opcheck(ops.relu.default, (x,))
    torch.library.opcheck(ops.relu_backward.default, (x, torch.randn(x.shape, device=device)))


def test_compiles_whole_and_once_for_all_shapes(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    def model(x, history, fill):
        y = vt.pad(x, (1, 1, 1, 1, 1, 0), MODES[:3], -1.5, history=history)
        y = vt.relu_(vt.replication_pad3d(y, 1) - 1)
        y = vt.nn.Pad([(0, 0), (0, 0), (0, 0), (2, -1), (0, 3)], "symmetric")(y)
        return vt.relu(vt.pad_to_multiple(y, (4, None, 8), fill) + 1)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for batch, frames, height, width in (4, 6, 9, 11), (2, 5, 7, 18), (5, 9, 10, 8):
        shapes = (batch, 3, frames, height, width), (batch, 3, 2, height, width), ()
        inputs = [small_integers(shape, torch.float32, device).requires_grad_() for shape in shapes]
        out, expected = compiled(*inputs), model(*inputs)
        assert torch.equal(out, expected)
        grads = (torch.autograd.grad(y, inputs, expected.detach()) for y in (out, expected))
        assert all(map(torch.equal, *grads))
    assert counter.frame_count == 1


def test_function_transforms(backend):
    def model(pad, relu):
        return lambda x: relu(pad(x, (2, 1), "reflect")).square()

    ours, theirs = model(vt.pad, vt.relu), model(F.pad, F.relu)
    x = small_integers((3, 2, 4), torch.float32, backend.device)
    for transform in torch.vmap, torch.func.jacrev, torch.func.jacfwd:
        assert torch.equal(transform(ours)(x), transform(theirs)(x))
    jacobians = (torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (ours, theirs))
    assert torch.equal(*jacobians)


def test_subclasses_meta_tensors_and_export(device):
    class Tagged(torch.Tensor):
        pass

    layer = torch.nn.Sequential(vt.nn.Pad((1, 2), "circular"), vt.nn.ReLU())
    x = torch.randn(2, 3, device=device)
    expected = F.pad(x, (1, 2), "circular").relu()
    tagged = layer(x.as_subclass(Tagged))
    assert type(tagged) is Tagged and torch.equal(tagged, expected)
    assert layer(x.to("meta")).shape == (2, 6)
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), expected)
