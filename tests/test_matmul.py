import itertools
import random

import pytest
import torch
from product_oracle import STORAGES, error, every_route, exact_product, ternary

import voxtile as vt
from voxtile.gemm.routes import Tiled

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.int8]
pytestmark = pytest.mark.usefixtures("eager_kernels")


def some_configs(backend):
    """The interpreter takes only the smallest tile of each kind of route."""
    return slice(None) if backend.name == "gpu" else slice(-1, None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("storages", list(itertools.product(STORAGES[:2], repeat=2)), ids="-".join)
def test_every_route_is_exact(kernels, monkeypatch, dtype, storages):
    kernels.require(dtype)
    m, n, k = (1000, 999, 1001) if kernels.name == "gpu" else (21, 35, 139)
    a, b = (
        ternary(s, dtype, kernels.device, x)
        for s, x in zip([(m, k), (k, n)], storages, strict=True)
    )
    expected = exact_product(a, b)
    for route in every_route(monkeypatch, a, b, configs=some_configs(kernels)):
        kernels.launches.clear()
        out = vt.matmul(a, b)
        assert out.is_contiguous() and torch.equal(out, expected), route
        assert kernels.launches["product_tiles"] == isinstance(route, Tiled)


@pytest.mark.parametrize("seed", range(24))
def test_random_batches_strides_and_biases(kernels, monkeypatch, seed):
    choose = random.Random(seed).choice
    dtype = choose([torch.float16, torch.float16, torch.float32, torch.int8])
    m, n, k = choose([1, 7, 8, 70]), choose([1, 5, 24, 40, 53]), choose([1, 3, 16, 24, 37])
    batches = choose([((), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (3,)), ((2, 2), (1,))])
    a, b = (
        ternary((*batch, *shape), dtype, kernels.device, choose(("rows", *STORAGES)))
        for batch, shape in zip(batches, [(m, k), (k, n)], strict=True)
    )
    plain = exact_product(a, b)
    shape = choose([(), (n,), (m, 1), (m, n), plain.shape, (*plain.shape[:-2], 1, n)])
    bias, relu = ternary(shape, plain.dtype, a.device, choose(STORAGES)), choose([False, True])
    expected = exact_product(a, b, bias, relu)
    for route in every_route(monkeypatch, a, b, bias, relu, slice(-1, None)):
        out = vt.matmul(a, b, bias=bias, activation="relu" if relu else None)
        assert out.is_contiguous() and torch.equal(out, expected), route
    kernels.assert_ran("product_tiles")


@pytest.mark.parametrize("ragged", list(itertools.product([False, True], repeat=3)), ids=str)
def test_only_ragged_sizes_are_masked(kernels, monkeypatch, ragged):
    m, n, k = (128 + 8 * odd for odd in ragged)
    a, b = (ternary(shape, torch.float16, kernels.device) for shape in [(m, k), (k, n)])
    for _ in every_route(monkeypatch, a, b, configs=slice(-1, None)):
        assert torch.equal(vt.matmul(a, b), exact_product(a, b))
    assert kernels.constants["product_tiles"]["MASKS"] == ragged


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 128, 1), (17, 1, 33), (3, 2, 0), (0, 2, 3), (2, 3, 2100)], ids=str
)
def test_thin_and_empty_products(backend, dtype, sizes):
    backend.require(dtype)
    m, n, k = sizes
    a, b = (ternary(shape, dtype, backend.device) for shape in [(m, k), (k, n)])
    bias = exact_product(a.new_ones(1), a.new_ones(1, n))
    assert torch.equal(vt.matmul(a, b), exact_product(a, b))
    assert torch.equal(vt.matmul(a, b, bias=bias), exact_product(a, b, bias))
    assert vt.matmul(a.expand(0, m, k), b.expand(2, 1, k, n)).shape == (2, 0, m, n)


def test_sums_are_wide_and_float32_is_not_rounded(backend):
    ones = torch.ones(1, 4096, dtype=torch.float16, device=backend.device)
    assert vt.matmul(ones, ones.T).item() == 4096
    fine = torch.full((32, 32), 1 + 2**-12, device=backend.device)
    assert torch.equal(vt.matmul(fine, torch.eye(32, device=backend.device)), fine)
    least = torch.full((1, 3001), -128, dtype=torch.int8, device=backend.device)
    assert vt.matmul(least, least.T - 1).item() == -128 * 127 * 3001
    backend.assert_ran("product_tiles")


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_error_is_that_of_one_rounding(backend, dtype):
    backend.require(dtype)
    a, b = (torch.randn(shape, device=backend.device).to(dtype) for shape in [(33, 515), (515, 29)])
    exact = a.double() @ b.double()
    bound = 1e-6 if dtype == torch.float32 else 1.05 * error(exact.to(dtype), exact)
    assert error(vt.matmul(a, b), exact) < bound
    backend.assert_ran("product_tiles")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_special_values_stay_in_their_rows(kernels, monkeypatch, dtype):
    a, b = (torch.ones(shape, dtype=dtype, device=kernels.device) for shape in [(12, 19), (19, 21)])
    a[2, 0], a[4, 18], a[7, 9] = torch.nan, torch.inf, -torch.inf
    expected = exact_product(a, b, relu=True)
    for route in every_route(monkeypatch, a, b, None, True, slice(-1, None)):
        out = vt.matmul(a, b, activation="relu")
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True, msg=str(route))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        [(19, 21), (21, 23), (23,)],
        [(2, 9, 21), (21, 23), (23,)],
        [(2, 9, 21), (21, 23), (9, 1)],
        [(2, 1, 9, 5), (3, 5, 7), (3, 1, 7)],
        [(21,), (2, 21, 5), (2, 5)],
        [(2, 5, 21), (21,), (5,)],
        [(0, 4), (4, 8), (8,)],
    ],
    ids=str,
)
def test_gradients(backend, shapes, relu):
    storages = "rows", "columns" if relu else "rows", "stepped"
    inputs = [
        ternary(shape, torch.float16, backend.device, storage).requires_grad_()
        for shape, storage in zip(shapes, storages, strict=True)
    ]
    out = vt.matmul(*inputs[:2], bias=inputs[2], activation="relu" if relu else None)
    expected = exact_product(*inputs, relu)
    assert torch.equal(out, expected)
    grad = ternary(out.shape, out.dtype, out.device)
    for found, exact in zip(
        *(torch.autograd.grad(y, inputs, grad) for y in (out, expected)), strict=True
    ):
        assert torch.equal(found, exact)
    if backend.name != "cpu" and out.numel():
        assert backend.launches["product_tiles"] == 3


def test_second_derivatives_and_in_place_edits(backend):
    def layer(a, b, bias):
        return vt.matmul(a, b, bias=bias, activation="relu")

    shapes = (2, 3, 4), (4, 5), (5,)
    inputs = [
        torch.randn(s, dtype=torch.float64, device=backend.device, requires_grad=True)
        for s in shapes
    ]
    assert torch.autograd.gradgradcheck(layer, inputs)
    for b in inputs[1], inputs[1].expand(2, 4, 5):
        (grad,) = torch.autograd.grad(
            vt.matmul(inputs[0], b, bias=inputs[2]).mul_(2).sum(), inputs[2]
        )
        assert grad.tolist() == [12] * 5


@pytest.mark.parametrize(
    ("a", "b", "options", "kind", "message"),
    [
        ((2, 3), (4, 5), {}, ValueError, r"inner sizes differ: a is \(2, 3\).*b is \(4, 5\)"),
        ((2, 2, 3), (3, 3, 5), {}, ValueError, r"batches.*\(2, 2, 3\).*\(3, 3, 5\)"),
        ((), (3,), {}, ValueError, r"needs an axis: a is \(\)"),
        ((2, 3), torch.ones(3, 2).half(), {}, TypeError, "a is.*float32.*b is.*float16"),
        ((2, 3), torch.ones(3, 2, device="meta"), {}, ValueError, "a is.*on cpu.*b is.*on meta"),
        (torch.ones(2, 2).int(), torch.ones(2, 2).int(), {}, TypeError, "or int8: a is.*int32"),
        ((2, 3), [[1.0]], {}, TypeError, "b must be a tensor"),
        ((2, 3), (3, 5), {"bias": torch.ones(2)}, ValueError, r"bias is \(2,\).*is \(2, 5\)"),
        ((2, 3), (3, 5), {"bias": torch.ones(1, 2, 5)}, ValueError, "bias does not broadcast"),
        ((2, 3), (3, 5), {"bias": torch.ones(5).double()}, TypeError, "bias must be torch.float32"),
        ((2, 3), (3, 5), {"activation": "gelu"}, ValueError, "activation must be"),
        (*[torch.ones(2**17, dtype=torch.int8)] * 2, {}, ValueError, "only 131071 products"),
    ],
)
def test_refusals(a, b, options, kind, message):
    a, b = (torch.ones(x) if isinstance(x, tuple) else x for x in (a, b))
    with pytest.raises(kind, match=message):
        vt.matmul(a, b, **options)
