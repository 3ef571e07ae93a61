"""The one-pass gradients of a weight and a bias, through each layer that multiplies sparse rows."""

import pytest
import torch
from product_oracle import error, stored, ternary

import voxtile as vt
import voxtile.spconv.pytorch as spconv

LAYERS = {
    "linear": vt.nn.Linear,
    "pointwise": lambda *widths, bias: vt.nn.SubmanifoldConv(*widths, 1, bias=bias, ndim=1),
    "spconv": lambda *widths, bias: spconv.SubMConv1d(*widths, 1, bias=bias),
}


def gradients(kind, layer, rows, grad):
    """Found, and then in float64."""
    coords = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
    tensor = spconv.SparseConvTensor if kind == "spconv" else vt.SparseTensor
    out = layer(tensor(rows, torch.stack([0 * coords, coords], 1), [len(rows) + 1], 1)).features
    found = torch.autograd.grad(out, list(layer.parameters()), grad)
    product = grad.double().T @ rows.double()
    expected = (product.T if kind == "spconv" else product).reshape(layer.weight.shape)
    return found, (expected, grad.double().sum(0))[: len(found)]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "bias", "storage"),
    [
        (0, 8, 8, True, "rows"),
        (1, 1, 1, True, "rows"),
        (577, 48, 20, True, "rows"),
        (130, 131, 67, True, "offset"),
        (70, 136, 264, True, "rows"),
        (1100, 16, 64, False, "stepped"),
    ],
)
def test_exact_sums(kernels, kind, dtype, count, inputs, outputs, bias, storage):
    kernels.require(dtype)
    layer = LAYERS[kind](inputs, outputs, bias=bias).to(kernels.device, dtype)
    rows, grad = (ternary((count, n), dtype, kernels.device, storage) for n in (inputs, outputs))
    for ours, exact in zip(*gradients(kind, layer, rows, grad), strict=True):
        assert ours.is_contiguous() and torch.equal(ours, exact.to(dtype))
    kernels.assert_ran("sum_row_products", "add_parts")


def test_infinities_stay_in_their_own_gradients(kernels):
    layer = vt.nn.Linear(5, 3).to(kernels.device, torch.float16)
    rows, grad = (stored(layer.weight.new_ones(70, n), "rows") for n in (5, 3))
    rows[3, 1] = grad[68, 2] = torch.inf
    for ours, exact in zip(*gradients("linear", layer, rows, grad), strict=True):
        assert torch.equal(ours, exact.half())
    kernels.assert_ran("sum_row_products")


def test_second_derivatives_take_products(kernels):
    layer = vt.nn.Linear(4, 3).to(kernels.device, torch.float16)
    rows = layer.weight.new_ones(2, 4).requires_grad_()
    out = layer(vt.SparseTensor(rows, rows.new_zeros(2, 2, dtype=torch.int32), (1,), 1)).features
    (grad,) = torch.autograd.grad(out.sum(), layer.weight, create_graph=True)
    assert torch.equal(*torch.autograd.grad(grad.sum(), rows), 3 * rows)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("widths", [(96, 20), (83, 150), (128, 96), (384, 256)], ids=str)
def test_long_sums_are_rounded_once_and_repeat(gpu, kind, widths):
    layer = LAYERS[kind](*widths, bias=True).to("cuda", torch.float16)
    rows, grad = (torch.randn(500_003, n, device="cuda", dtype=torch.float16) for n in widths)
    found, expected = gradients(kind, layer, rows, grad)
    for ours, exact in zip(found, expected, strict=True):
        assert error(ours, exact) < 1.1 * error(exact.half(), exact)
    assert all(map(torch.equal, found, gradients(kind, layer, rows, grad)[0]))
