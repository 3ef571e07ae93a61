import copy
import threading
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from pad_oracle import small_integers
from product_oracle import ternary
from torch import nn
from torch.utils.checkpoint import checkpoint

import voxtile as vt
from voxtile import takeover
from voxtile.gemm import costs, product
from voxtile.gemm.routes import Library

PADS = [nn.ZeroPad3d(1), nn.ReplicationPad3d(2), nn.ReflectionPad3d(1), nn.CircularPad3d(1)]


@pytest.fixture
def x(kernels, monkeypatch):
    """A small tensor that counts as large."""
    monkeypatch.setattr(takeover, "LEAST_ELEMENTS", dict.fromkeys(takeover.LEAST_ELEMENTS, 100))
    return small_integers((2, 3, 4, 4, 5), torch.float32, kernels.device).requires_grad_()


def test_an_unchanged_model_runs_on_the_kernels(kernels, x):
    conv = nn.Conv3d(3, 2, 3, padding=1, padding_mode="replicate", bias=False, device=x.device)
    conv.weight.data = small_integers(conv.weight.shape, torch.float32, x.device).sign()
    model = nn.Sequential(*copy.deepcopy(PADS), nn.ConstantPad1d((1, -1), 2.0), conv)
    expected = model(x)
    with vt.use_kernels():
        out = model(x)
    assert torch.allclose(out, expected, atol=0.01)
    assert torch.allclose(*(torch.autograd.grad(y.sum(), x)[0] for y in (out, expected)), atol=0.01)
    assert kernels.launches == {"pad_tiles": 8, "fold_tiles": 4}


def test_small_and_unusual_calls_stay_with_pytorch(kernels, x):
    with vt.use_kernels():
        assert F.pad(x[0, 0], (1, 1)).shape == (4, 4, 7)
        assert F.pad(x.int(), (1, 0), value=1.5)[..., 0].unique().tolist() == [1]
        assert F.pad(x.to("meta") if x.is_cuda else x.bool(), (1, 1)).shape[-1] == 7
        for amounts, mode in ((5, 0) * 3, "reflect"), ((1, 1), "replicate"), ((1, 1), "symmetric"):
            with pytest.raises(RuntimeError):
                F.pad(x, amounts, mode)
        with pytest.raises(RuntimeError, match=r"divisible by 2|must be even"):
            F.pad(x, (1, 1, 1))
    assert not kernels.launches


def test_the_scope_nests_and_ends_even_on_an_error(kernels, x):
    with pytest.raises(KeyError), vt.use_kernels():
        with vt.use_kernels():
            F.pad(x, (1, 1))
            F.pad(x[0, 0], (1, 1))
        F.pad(input=x, pad=[1, 1], value=3)
        other = threading.Thread(target=F.pad, args=(x, (1, 1)))
        other.start()
        other.join()
        raise KeyError
    F.pad(x, (1, 1))
    assert kernels.launches == {"pad_tiles": 2}
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("layer", PADS, ids=str)
def test_activation_checkpointing(kernels, x, layer, deterministic):
    def block(x):
        return layer(x * x).square()

    (expected,) = torch.autograd.grad(block(x).sum(), x)
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        with vt.use_kernels():
            out = checkpoint(block, x, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], expected)
    finally:
        torch.use_deterministic_algorithms(False)
    assert deterministic or kernels.launches.total() >= 2


def test_compiled_models_are_left_to_the_compiler(kernels, x):
    torch._dynamo.reset()
    compiled = torch.compile(PADS[1], fullgraph=True, backend="eager")
    with vt.use_kernels():
        out = compiled(x)
    assert torch.equal(out, PADS[1](x))


@pytest.fixture
def odd(kernels, eager_kernels, monkeypatch):
    """Small, misaligned operands that count as large."""
    monkeypatch.setattr(takeover, "LEAST_OPERANDS", 0)
    monkeypatch.setattr(
        product, "costs", Mock(choose=costs.choose, estimate=lambda _, r: 99 * (r == Library()))
    )
    return [ternary(shape, torch.float16, kernels.device) for shape in [(9, 21), (21, 5), (5,)]]


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b, c: a @ b,
        lambda a, b, c: torch.matmul(a.view(3, 3, 21), b),
        lambda a, b, c: a.mm(b),
        lambda a, b, c: torch.bmm(a[None], b[None]),
        lambda a, b, c: torch.addmm(c, a, b),
        lambda a, b, c: torch.baddbmm(c, a[None], b[None]),
        lambda a, b, c: F.linear(a, weight=b.T, bias=c),
    ],
)
def test_misaligned_products_are_taken_over(kernels, odd, call):
    a, b = (t.requires_grad_() for t in odd[:2])
    expected = call(*odd)
    with vt.use_kernels():
        out = call(*odd)
    assert torch.equal(out, expected)
    assert all(map(torch.equal, *(torch.autograd.grad(y.sum(), (a, b)) for y in (out, expected))))
    assert kernels.launches["product_tiles"] == 3


def test_a_linear_layer_is_taken_over_under_autocast(kernels, odd):
    layer = nn.Linear(21, 5, device=kernels.device)
    with torch.autocast(kernels.device.type, torch.float16):
        expected = layer(odd[0].float())
        with vt.use_kernels():
            torch.testing.assert_close(layer(odd[0].float()), expected)
    assert kernels.launches["product_tiles"] == 1


def test_other_products_stay_with_pytorch(kernels, odd):
    a, b, c = odd
    with vt.use_kernels():
        assert torch.equal(a.new_ones(8, 16) @ a.new_ones(16, 8), a.new_full((8, 8), 16))
        assert torch.equal(torch.addmm(c, a, b, alpha=0), c.expand(9, 5))
        assert torch.equal(torch.mm(a, b, out=a.new_empty(0)), (a.float() @ b.float()).half())
        for refused in lambda: a @ a, lambda: a @ b.float(), lambda: torch.mm(a[None], b):
            with pytest.raises(RuntimeError):
                refused()
        out = checkpoint(torch.matmul, a, b.requires_grad_(), use_reentrant=False)
    out.sum().backward()
    assert not kernels.launches
