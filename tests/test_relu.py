import math

import numpy as np
import pytest
import torch
from pad_oracle import LAYOUTS, relaid, same_bits

import voxtile as vt

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def by_numpy(x):
    return torch.from_numpy(np.maximum(x.detach().cpu().double().numpy(), 0)).to(x.dtype)


def assert_kernel_ran_on_gaps(backend, x):
    """Dense memory, in any order, is PyTorch's."""
    if torch.empty_like(x).stride() == x.stride():
        assert not backend.launches
    else:
        backend.assert_ran("relu_tiles")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(4099,), (3, 5, 7), (2, 16, 3, 48)], ids=str)
def test_values_and_gradient_on_any_strides(backend, shape, layout):
    values, grad = torch.randn(2, *shape, device=backend.device).half()
    x = relaid(values, layout).requires_grad_()
    out = vt.relu(x)
    assert same_bits(out, by_numpy(values))
    assert out.stride() == torch.relu(x).stride()
    for upstream in grad, relaid(grad, layout), grad[:1].expand(shape):
        (ours,) = torch.autograd.grad(out, x, upstream, retain_graph=True)
        assert torch.equal(ours, upstream * (values > 0))
    assert_kernel_ran_on_gaps(backend, x)


@pytest.mark.parametrize(
    "view", [np.s_[...], np.s_[1:, 8:24], np.s_[::2, 3::5], np.s_[2, 7]], ids=str
)
def test_in_place_touches_only_its_view(backend, view):
    whole = -torch.randn(6, 32, device=backend.device).abs()
    expected = whole.clone()
    expected[view] = 0
    x, version = whole[view], whole._version
    assert vt.relu_(x) is x
    assert torch.equal(whole, expected) and whole._version > version
    assert_kernel_ran_on_gaps(backend, x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("relu", [vt.nn.ReLU(), vt.nn.ReLU(inplace=True)], ids=str)
@pytest.mark.parametrize("step", [1, 2])
def test_special_values(backend, dtype, relu, step):
    backend.require(dtype)
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    values = [math.nan, -math.inf, -1, -0.0, 0, least, 2, math.inf]
    x = torch.tensor(values, dtype=dtype, device=backend.device, requires_grad=True)
    spaced = x.repeat_interleave(step)[::step]
    out = relu(spaced)
    assert out[0].isnan() and out[1:].tolist() == [0, 0, 0, 0, least, 2, math.inf]
    out.backward(x.new_tensor([1, 1, math.nan, 1, 1, 1, 1, 1]))
    assert x.grad.tolist() == [1, 0, 0, 0, 0, 1, 1, 1]
    assert_kernel_ran_on_gaps(backend, spaced)


@pytest.mark.parametrize(
    "name", ["int8", "int16", "int32", "int64", "uint8", "uint32", "bool", "float8_e4m3fn"]
)
@pytest.mark.parametrize("step", [1, 2])
def test_other_dtypes(backend, name, step):
    values = torch.tensor([-120, -1, 0, 1, 120]).repeat_interleave(step)
    x = values.to(getattr(torch, name)).to(backend.device)[::step]
    out = vt.relu(x)
    assert same_bits(out, by_numpy(x)) and out.data_ptr() != x.data_ptr()
    assert same_bits(vt.relu_(x), out)


def test_exact_on_large_integers_and_packed_float4(backend):
    big = torch.tensor([2**63 - 1, 0, -(2**63)], device=backend.device)[::2]
    assert vt.relu(big).tolist() == [2**63 - 1, 0]
    codes = torch.tensor([0x17, 0x9F, 0x2A, 0xB3], dtype=torch.uint8, device=backend.device)
    assert vt.relu(codes.view(torch.float4_e2m1fn_x2)).view(torch.uint8).tolist() == [
        0x17,
        0,
        0x20,
        3,
    ]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)], ids=str)
def test_tiny_and_empty(backend, shape):
    x = torch.full(shape, -1.0, device=backend.device, requires_grad=True)
    vt.relu_(vt.relu(x) + x).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_second_derivatives_through_a_view(backend):
    def cubed(x):
        doubled = 2 * x
        vt.relu_(doubled[1:, ::2])
        return (doubled + vt.relu(x)) ** 3

    x = torch.randn(3, 4, dtype=torch.float64, device=backend.device, requires_grad=True)
    assert torch.autograd.gradcheck(cubed, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cubed, x, fast_mode=True)


def test_refusals_leave_the_values_alone(backend):
    x = torch.full((4,), -1.0, device=backend.device, requires_grad=True)
    for refused in x, x[1:], (x + 0).chunk(2)[0]:
        with pytest.raises(RuntimeError, match=r"in-?place"):
            vt.relu_(refused)
        assert (refused == -1).all()
    with pytest.raises(ValueError, match="x is expanded"):
        vt.relu_(x.detach().expand(2, 4))
    for relu in vt.relu, vt.relu_:
        with pytest.raises(TypeError, match="x must be real"):
            relu(torch.ones(1, dtype=torch.complex64))
        with pytest.raises(TypeError, match="x must be a tensor"):
            relu(1.0)
