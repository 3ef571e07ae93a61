"""Small inputs with known answers, of the kinds that break sparse convolution libraries."""

import math

import pytest
import torch
from oracle import KINDS, Layer, random_tensor, sparse

import voxtile as vt

NAN, INF = math.nan, math.inf


def summed(x, kernel=3):
    """Each row's sum over its neighbourhood."""
    weight = x.features.new_ones(1, *[kernel] * len(x.shape), 1)
    return vt.submanifold_conv(x, weight).features[:, 0]


@pytest.mark.parametrize(
    ("side", "sites"),
    [
        (2048, [(0, 0, 0, 0), (0, 1024, 0, 0), (1, 0, 0, 0)]),  # keys equal modulo 2**32
        (4, [(0, 0, 0, 3), (0, 0, 1, 0), (1, 3, 0, 0)]),  # adjacent keys
        (4, [(0, 3, 3, 3), (1, 0, 0, 0), (1, 3, 0, 0)]),
        (2**20, [(0, 0, 0, 0), (0, 0, 0, 65536), (1, 2**20 - 1, 2**20 - 1, 2**20 - 1)]),
    ],
)
def test_keys_do_not_alias(backend, side, sites):
    assert summed(sparse(sites, [1, 10, 100], (side,) * 3, backend.device, 2)).tolist() == [
        1,
        10,
        100,
    ]


def test_far_end_of_the_longest_axis(backend):
    x = sparse([(1024, 2**30 - 1), (1024, 2**30 - 2)], [1, 10], (2**30,), backend.device, 1025)
    assert summed(x).tolist() == [11, 11]


@pytest.mark.parametrize(("size", "centre", "corner"), [(5, 125, 27), (7, 343, 64)])
def test_kernels_with_more_taps_than_a_mask_has_bits(backend, size, centre, corner):
    x = vt.SparseTensor.from_dense(torch.ones(1, 1, size, size, size, device=backend.device))
    sums = summed(x, size)
    assert (sums[size**3 // 2], sums[0], sums[-1]) == (centre, corner, corner)


@pytest.mark.parametrize("axis", range(3))
def test_tap_order(backend, axis):
    step, kernel = [0, 0, 0], [1, 1, 1]
    step[axis], kernel[axis] = 1, 3
    x = sparse([(0, 0, 0, 0), (0, *step)], [1, 10], (4, 4, 4), backend.device)
    weight = x.features.new_tensor([1, 2, 3]).view(1, *kernel, 1)
    assert vt.submanifold_conv(x, weight).features.tolist() == [[32], [21]]


def test_pointwise_weight_is_out_by_in(backend):
    x = sparse([(0, 0)], [0], (1,), backend.device)
    x = x.with_features(x.features.new_tensor([[1, 0]]))
    weight = x.features.new_tensor([[1, 2], [3, 4]]).view(2, 1, 2)
    assert vt.submanifold_conv(x, weight).features.tolist() == [[1, 3]]


def test_duplicate_sites(backend):
    x = sparse([(0, 1, 1, 1), (0, 1, 1, 1), (0, 1, 1, 2)], [1, 10, 100], (4,) * 3, backend.device)
    x.features.requires_grad_()
    sums = summed(x)
    assert sums.tolist() == [101, 110, 101]
    sums.sum().backward()
    assert x.features.grad.tolist() == [[2], [1], [3]]


@pytest.mark.parametrize("kind", KINDS)
def test_no_sites(backend, kind):
    layer = Layer.usual(kind)
    x, weight, bias, onto = layer.inputs(backend.device, torch.float32, 4, 8, count=0)
    leaves = [tensor.requires_grad_() for tensor in (x.features, weight, bias)]
    out = layer.run(x, weight, bias, onto)
    assert (out.features.shape, out.coords.shape) == ((0, 8), (0, 4))
    for leaf, grad in zip(leaves, torch.autograd.grad(out.features.sum(), leaves), strict=True):
        assert torch.equal(grad, torch.zeros_like(leaf))


@pytest.mark.parametrize("size", [1, 5])
def test_every_site_dropped_and_restored(backend, size):
    x = sparse([(0, size - 1)], [7], (size,), backend.device)
    weight = x.features.new_ones(1, 2, 1).requires_grad_()
    coarse = vt.sparse_conv(x, weight, stride=2)
    back = vt.sparse_conv_transpose(coarse, weight, x.features.new_ones(1), stride=2, onto=x)
    assert (len(coarse.features), back.features.tolist()) == (0, [[1]])
    back.features.sum().backward()
    assert weight.grad.tolist() == [[[0], [0]]]


@pytest.mark.parametrize("kind", KINDS)
def test_views(backend, kind):
    def spaced(tensor):
        return torch.stack([tensor, tensor * 0 - 1], dim=-1)[..., 0]

    def shifted(tensor):  # contiguous, but off the alignment of wide loads
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    def transposed(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    layer = Layer(kind, (6, 6), (3, 3), (1, 1), (1, 1), (1, 1))
    x, weight, bias, onto = layer.inputs(backend.device, torch.float16, 16, 16, count=30)

    def results(view):
        leaves = [view(t).requires_grad_() for t in (x.features, weight, bias)]
        same = vt.SparseTensor(leaves[0], view(x.coords), x.shape, 2)
        out = layer.run(same, *leaves[1:], onto).features
        return out, *torch.autograd.grad(out, leaves, view(out.detach()))

    expected = results(torch.clone)
    for view in spaced, shifted, transposed:
        assert all(map(torch.equal, results(view), expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [1, 64])
@pytest.mark.parametrize("value", [NAN, INF])
def test_special_value_stays_in_its_row(backend, value, channels, dtype):
    x = sparse([(0, 0), (0, 3), (0, 4)], [value, 1, 2], (5,), backend.device)
    x = x.with_features(x.features.repeat(1, channels).to(dtype))
    weight = x.features.new_ones(channels, 3, channels).requires_grad_()
    out = vt.submanifold_conv(x, weight).features
    out.backward(torch.ones_like(out))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    sums = [value, 3 * channels, 3 * channels]
    torch.testing.assert_close(out[:, 0], out.new_tensor(sums), **exactly)
    torch.testing.assert_close(weight.grad[0, :, 0], out.new_tensor([1, value, 2]), **exactly)


def test_fused_relu(backend):
    values = [NAN, -INF, -1, -0.0, 0, 1e-45, 2, INF]
    x = sparse([(0, i) for i in range(8)], [0] * 8, (8,), backend.device)
    residual = x.features.new_tensor(values)[:, None].requires_grad_()
    out = vt.submanifold_conv(x, residual.new_ones(1, 1, 1), residual=residual, relu=True).features
    expected = out.new_tensor([NAN, 0, 0, 0, 0, 1e-45, 2, INF])
    torch.testing.assert_close(out[:, 0], expected, rtol=0, atol=0, equal_nan=True)
    out.backward(out.new_tensor([1, 1, NAN, 1, 1, 1, 1, 1])[:, None])
    assert residual.grad[:, 0].tolist() == [1, 0, 0, 0, 0, 1, 1, 1]


def test_float32_is_not_rounded_to_tf32(backend):
    x = random_tensor(40, (40,), 32, backend.device)
    x = x.with_features(torch.full_like(x.features, 1 + 2**-12))
    identity = torch.eye(32, device=backend.device)[:, None]
    assert torch.equal(vt.submanifold_conv(x, identity).features, x.features)


def test_half_sums_in_float32(backend):
    x = random_tensor(1, (1,), 4096, backend.device, torch.float16)
    ones = torch.ones_like(x.features)
    assert vt.submanifold_conv(x.with_features(ones), ones[None]).features.item() == 4096


def test_edited_weight_is_used(backend):
    x = sparse([(0, 0)], [3], (1,), backend.device)
    with torch.inference_mode():
        weight = x.features.new_ones(1, 3, 1)
        assert vt.submanifold_conv(x, weight).features.item() == 3
        weight.data.mul_(2)
        assert vt.submanifold_conv(x, weight).features.item() == 6


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 2)}, TypeError, "x must be a SparseTensor"),
        ({"weight": torch.zeros(4, 3, 3, 2, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.zeros(4, 3, 3, 2).double()}, TypeError, "weight is torch.float64"),
        ({"weight": torch.zeros(4, 3, 3, 2).int()}, TypeError, "weight must be a float16"),
        ({"weight": torch.zeros(4, 2, 3, 3)}, ValueError, "takes 3 channels but x has 2"),
        ({"weight": torch.zeros(4, 3, 2)}, ValueError, "2 kernel axes"),
        ({"bias": torch.zeros(3)}, ValueError, r"bias must have shape \(4,\)"),
        ({"residual": torch.zeros(1, 1)}, ValueError, "residual must have shape"),
        ({"groups": 3}, ValueError, "groups must divide"),
        ({"output_padding": -1}, ValueError, "output_padding"),
        ({"onto": random_tensor(3, (9, 9), 1, "cpu")}, ValueError, "does not give the shape of x"),
        ({"onto": random_tensor(3, (6, 6), 1, "cpu", batch_size=2)}, ValueError, "batch_size 2"),
    ],
)
def test_refusals(change, error, message):
    valid = {"x": random_tensor(3, (4, 4), 2, "cpu"), "weight": torch.zeros(4, 3, 3, 2)}
    with pytest.raises(error, match=message):
        vt.sparse_conv_transpose(**valid | change)
    assert vt.sparse_conv_transpose(**valid).shape == (6, 6)
