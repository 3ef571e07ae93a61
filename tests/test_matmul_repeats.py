"""A product that follows a similar one reuses its checks and its plan, and is still right."""

import weakref

import pytest
import torch
from product_oracle import every_route, exact_chain, exact_product, ternary

import voxtile as vt
from voxtile.gemm import costs
from voxtile.gemm.matrices import typical_rows

pytestmark = pytest.mark.usefixtures("eager_kernels")


def test_typical_rows_are_near_and_need_the_same_masks():
    for rows in *range(9000), 200_000, 500_000, 2**30 - 1, 2**30 + 96:
        typical = typical_rows(rows)
        assert 0 <= rows - typical <= max(rows // 32, 15) and typical_rows(typical) == typical
        assert all((rows % tile == 0) == (typical % tile == 0) for tile in (8, 16, 32, 64, 128))


@pytest.mark.parametrize("storage", ["rows", "offset"])
def test_nearby_row_counts_on_every_route(kernels, monkeypatch, storage):
    def matrix(*shape, storage="rows"):
        return ternary(shape, torch.float16, kernels.device, storage)

    b, bias = matrix(19, 21), matrix(21)
    first = matrix(130, 19, storage=storage)
    for route in every_route(monkeypatch, first, b, bias, configs=slice(-1, None)):
        for rows in 138, 129, 143, 256, 257:
            a = matrix(rows, 19, storage=storage)
            assert torch.equal(vt.matmul(a, b, bias=bias), exact_product(a, b, bias)), route
    kernels.assert_ran("product_tiles", "pad_tiles")


def test_nearby_row_counts_in_a_chain(backend):
    b0, b1 = (ternary(shape, torch.float16, backend.device) for shape in [(9, 20), (20, 5)])
    for rows in 256, 264, 257, 271:
        a = ternary((rows, 9), torch.float16, backend.device)
        assert torch.equal(vt.matmul_chain(a, b0, b1), exact_chain(a, b0, b1))
        assert torch.equal(vt.matmul(a, b0[:, 0]), exact_product(a, b0[:, 0]))
    backend.assert_ran("chain_tiles")


@pytest.mark.parametrize("width", [9, 16])
@pytest.mark.parametrize("storage", ["rows", "columns"])
def test_nearby_row_counts_in_a_chains_gradients(kernels, width, storage):
    def matrix(*shape, storage="rows"):
        return ternary(shape, torch.float16, kernels.device, storage)

    weights = [t.requires_grad_() for t in (matrix(width, 20), matrix(20, width), matrix(20))]
    for rows in 271, 257, 264, 256:
        leaves = a, b0, b1, bias = matrix(rows, width).requires_grad_(), *weights
        outs = vt.matmul_chain(a, b0, b1, add0=bias), exact_chain(a, b0, b1, [bias])
        grad = matrix(rows, width, storage=storage)
        assert all(map(torch.equal, *(torch.autograd.grad(out, leaves, grad) for out in outs)))
    kernels.assert_ran("chain_gradient_tiles")


def test_nearby_row_counts_share_one_choice(kernels, monkeypatch):
    choose, problems = costs.choose, []
    monkeypatch.setattr(
        costs, "choose", lambda problem: problems.append(problem) or choose(problem)
    )
    a, b = (ternary(shape, torch.float16, kernels.device) for shape in [(143, 16), (16, 16)])
    for rows in 131, 137, 143:
        vt.matmul(a[:rows], b)
    assert len(problems) == 1


def test_a_good_call_lets_no_bad_one_through(backend):
    a, b, bias = (torch.ones(s, device=backend.device) for s in [(141, 4), (4, 4), (129, 4)])
    vt.matmul(a[:129], b, bias=bias)
    vt.matmul_chain(a[:129], b, b, add0=bias)
    with pytest.raises(ValueError, match="bias does not broadcast"):
        vt.matmul(a, b, bias=bias)
    with pytest.raises(ValueError, match="add0 does not broadcast"):
        vt.matmul_chain(a, b, b, add0=bias)
    with pytest.raises(TypeError, match="bias must be"):
        vt.matmul(a[:129], b, bias=bias.half())
    assert torch.equal(vt.matmul(a[:129], torch._neg_view(b), bias=bias), -3 * bias)


@pytest.mark.parametrize("widths", [(4, 3), (4, 5, 3)], ids=str)
def test_gradients_after_calls_without_them(backend, widths):
    layer = (vt.nn.Linear if len(widths) == 2 else vt.nn.MLP)(*widths, device=backend.device)
    x = torch.ones(6, 4, device=backend.device)
    with torch.no_grad():
        layer(x)
    assert layer(x).requires_grad
    assert not layer.requires_grad_(False)(x).requires_grad
    for leaf in x, *layer.parameters():
        leaf.requires_grad_()
        assert layer(x).requires_grad
        leaf.requires_grad_(False)


def test_no_tensor_is_kept(backend):
    tensors = [torch.ones(2, 4, 4, device=backend.device) for _ in range(4)]
    vt.matmul(*tensors[:2], bias=tensors[3])
    vt.matmul_chain(*tensors[:3], add0=tensors[3])
    references = list(map(weakref.ref, tensors))
    del tensors
    assert [reference() for reference in references] == [None] * 4
