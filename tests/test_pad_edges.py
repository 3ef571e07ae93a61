"""Padding: known answers, empty tensors, every dtype, fill values and bad input."""

import math

import numpy as np
import pytest
import torch
from pad_oracle import MODES, same_bits, sources

import voxtile as vt

TORCH_MODES = ["constant", "replicate", "reflect", "circular"]
CROPS = {
    (-1, 2): ([2, 3, 4, 0, 0], [2, 3, 4, 4, 4], [2, 3, 4, 3, 2], [2, 3, 4, 2, 3]),
    (-3, 2): ([4, 0, 0], [4, 4, 4], [4, 3, 2], [4, 4, 4]),
    (-2, -2): ([], None, None, []),
    (-5, 3): (None, [4, 4], [2, 1], None),
    (-4, 2): ([0, 0], [4, 4], [3, 2], None),
}
DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


@pytest.mark.parametrize("amounts", CROPS, ids=str)
def test_crops(backend, amounts):
    x = torch.tensor([1, 2, 3, 4], device=backend.device)
    for mode, expected in zip(TORCH_MODES, CROPS[amounts], strict=True):
        if expected is None:
            with pytest.raises(ValueError, match=rf"pad .* axis 0, of length 4, in {mode} mode"):
                vt.pad(x, amounts, mode)
        else:
            assert vt.pad(x, amounts, mode).tolist() == expected


def test_known_answers(backend):
    x = torch.tensor([1.0, 2.0, 3.0], device=backend.device, requires_grad=True)
    assert vt.pad(x, (5, 4), "reflect").tolist() == [2, 1, 2, 3] * 3
    assert vt.pad(x, (4, 5), "circular").tolist() == [3, 1, 2] * 4
    assert vt.pad(x[:1], (2, 2), "reflect").tolist() == [1] * 5
    square = torch.tensor([[1, 2], [3, 4]], device=backend.device)
    for ones in (1, 1, 1, 1), [(1, 1)], np.ones((2, 2), int):
        assert vt.pad(square, ones, "replicate").tolist() == [[1, 1, 2, 2]] * 2 + [[3, 3, 4, 4]] * 2
    gradients = [3, 4, 5], [6, 4, 11], [3, 12, 6], [9, 5, 7]
    for mode, expected in zip(TORCH_MODES, gradients, strict=True):
        grad = torch.arange(1.0, 7.0, device=backend.device)
        assert torch.autograd.grad(vt.pad(x, (2, 1), mode), x, grad)[0].tolist() == expected


@pytest.mark.parametrize("mode", MODES)
def test_empty_tensors(backend, mode):
    x = torch.ones(0, 3, 4, device=backend.device, requires_grad=True)
    out = vt.pad(x, (1, 1), mode)
    assert out.shape == (0, 3, 6)
    assert torch.autograd.grad(out.sum(), x)[0].shape == x.shape
    assert vt.pad(x, (1, 1), mode, history=x, history_axis=1).shape == (0, 6, 6)
    hollow = torch.ones(2, 3, 0, device=backend.device, requires_grad=True)
    assert vt.pad(hollow, (0, 0, 1, 1), mode).shape == (2, 5, 0)
    if mode != "constant":
        with pytest.raises(ValueError, match="nothing to repeat"):
            vt.pad(hollow, (1, 1), mode)
        return
    out = vt.pad(hollow, (1, 1), value=5)
    assert out.tolist() == [[[5, 5]] * 3] * 2
    assert torch.autograd.grad(out.sum(), hollow)[0].shape == hollow.shape
    x = torch.ones(5, 3, device=backend.device, requires_grad=True)
    for amounts, shape in ((-1, -2, 1, 1), (7, 0)), ((-3, 2), (5, 2)):
        out = vt.pad(x, amounts)
        assert out.shape == shape and not out.any()
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("name", DTYPES.split())
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_moves_as_bits(backend, name):
    dtype = getattr(torch, name)
    raw = torch.randint(2 if name == "bool" else 256, (48, dtype.itemsize), dtype=torch.uint8)
    x = raw.to(backend.device).view(dtype).view(3, 16)
    packed = name.startswith("float4")
    one = torch.tensor([0x11], dtype=torch.uint8) if packed else torch.ones(1).to(dtype)
    table = torch.cat([raw, one.view(torch.uint8)[None]])
    for pairs, modes in ([(1, 2), (0, 0)], ["constant"] * 2), ([(1, 1), (3, 2)], MODES[:3:2]):
        expected = table[sources(x.shape, pairs, modes)].view(dtype)[..., 0]
        assert same_bits(vt.pad(x, pairs, modes, 1), expected)
        assert same_bits(vt.pad(x, pairs, modes, one.view(dtype)[0].to(backend.device)), expected)
    if name != "complex128":
        backend.assert_ran("pad_tiles")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.int64, 2**53 + 1),
        (torch.int64, 2**63 - 1),
        (torch.int64, -(2**63)),
        (torch.uint64, 2**64 - 1),
        (torch.uint8, 255.0),
        (torch.float16, -math.inf),
        (torch.float16, math.nan),
        (torch.float32, 0.0),
        (torch.float32, -0.0),
        (torch.float32, np.float32(0.1)),
        (torch.float64, 0.1),
        (torch.complex64, 1 - 2j),
        (torch.complex128, 0.1 - 2j),
    ],
    ids=str,
)
def test_fill_is_exact(backend, dtype, value):
    out = vt.pad(torch.ones(1).to(backend.device, dtype), (0, 1), value=value)
    assert same_bits(out[1:], torch.tensor([value], dtype=dtype))


def test_fill_tensors_of_other_types(backend):
    x = torch.zeros(1, dtype=torch.float16, device=backend.device)
    assert vt.pad(x, (1, 0), value=torch.tensor(1.5)).tolist() == [1.5, 0]
    packed = torch.zeros(1, dtype=torch.uint8, device=backend.device).view(torch.float4_e2m1fn_x2)
    code = torch.tensor(10, dtype=torch.uint8, device=backend.device)
    assert vt.pad(packed, (1, 0), value=code).view(torch.uint8).tolist() == [0xAA, 0]


def test_lazily_conjugated_and_negated_views(backend):
    x = torch.tensor([1 + 2j, 3 + 4j], device=backend.device, requires_grad=True)
    assert vt.pad(x.conj(), (1, 0), value=5j).tolist() == [5j, 1 - 2j, 3 - 4j]
    assert vt.pad(x.conj().imag, (1, 0), "replicate").tolist() == [-2, -2, -4]
    grad = torch.tensor([1j, 2j, 3], device=backend.device).conj()
    assert torch.autograd.grad(vt.pad(x, (1, 0), "replicate"), x, grad)[0].tolist() == [-3j, 3]


X = torch.zeros(2, 3, 4)
BAD = {
    "x must be a tensor": (TypeError, lambda: vt.pad([1], (1, 1))),
    "x must be a dense": (TypeError, lambda: vt.pad(X.to_sparse(), (1, 1))),
    "x needs 1 to 8 axes, got 0": (ValueError, lambda: vt.pad(X.sum(), ())),
    "x needs 1 to 8 axes, got 9": (ValueError, lambda: vt.pad(torch.zeros([1] * 9), (1, 1))),
    "pad must be a list": (TypeError, lambda: vt.pad(X, 1)),
    "pad must hold integers": (TypeError, lambda: vt.pad(X, (1.5, 1))),
    "pad needs two amounts": (ValueError, lambda: vt.pad(X, (1, 1, 1))),
    "at most 3 axes": (ValueError, lambda: vt.pad(X, (1,) * 8)),
    "pair for each of 3 axes": (ValueError, lambda: vt.pad(X, [(1, 1), (1, 1)])),
    "each pair of pad": (TypeError, lambda: vt.pad(X, [(1, 1), 1, 1])),
    "no tensor can be that long": (ValueError, lambda: vt.pad(X, (2**62, 2**62))),
    "mode must be one of": (ValueError, lambda: vt.pad(X, (1, 1), "edge")),
    "mode needs one name": (ValueError, lambda: vt.pad(X, (1, 1), ["reflect"] * 2)),
    "value is for constant mode": (ValueError, lambda: vt.pad(X, (1, 1), "reflect", 1)),
    "value must be a number": (TypeError, lambda: vt.pad(X, (1, 1), value="1")),
    "0-d tensor, got shape": (ValueError, lambda: vt.pad(X, (1, 1), value=X)),
    "value must be a torch.uint8": (TypeError, lambda: vt.pad(X.byte(), (1, 1), value=X.sum())),
    "value 300": (ValueError, lambda: vt.pad(X.byte(), (1, 1), value=300)),
    "value 1.5": (ValueError, lambda: vt.pad(X.int(), (1, 1), value=1.5)),
    "value nan": (ValueError, lambda: vt.pad(X.int(), (1, 1), value=math.nan)),
    "value 2 ": (ValueError, lambda: vt.pad(X.bool(), (1, 1), value=2)),
    "value 1000000.0": (ValueError, lambda: vt.pad(X.half(), (1, 1), value=1e6)),
    "value inf": (ValueError, lambda: vt.pad(X.to(torch.float8_e4m3fn), (1, 1), value=math.inf)),
    "value 1j": (ValueError, lambda: vt.pad(X, (1, 1), value=1j)),
    "history is torch.float16": (TypeError, lambda: vt.pad(X, (1, 1), history=X.half())),
    "history is on meta": (ValueError, lambda: vt.pad(X, (1, 1), history=X.to("meta"))),
    "history must have the shape": (ValueError, lambda: vt.pad(X, (1, 1), history=X[:, 1:])),
    "history_axis -3": (ValueError, lambda: vt.pad(X[0], (1, 1), history=X[0])),
    r"x must be \[C, D, H, W\]": (ValueError, lambda: vt.replication_pad3d(X, 1)),
    "padding needs one amount or six": (ValueError, lambda: vt.replication_pad3d(X[None], (1, 1))),
    "tiles needs a positive size": (ValueError, lambda: vt.pad_to_multiple(X, (0, 2))),
    "tiles must hold integers": (TypeError, lambda: vt.pad_to_multiple(X, 2.5)),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    error, call = BAD[message]
    with pytest.raises(error, match=message):
        call()
