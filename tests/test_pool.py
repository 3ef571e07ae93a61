"""Pooling against windows listed in Python, in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import Layer, assert_near, exact, random_tensor, sparse

import voxtile as vt

DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
POOLS = {"max": vt.sparse_max_pool, "mean": vt.sparse_avg_pool}


def reduced(rows, reduction):
    return getattr(torch, {"max": "amax"}.get(reduction, reduction))(rows, 0)


def by_site(features, coords, reduction):
    rows = {}
    for row, site in enumerate(coords.tolist()):
        rows.setdefault(tuple(site), []).append(row)
    return {site: reduced(features[each], reduction) for site, each in rows.items()}


def window(layer, coarse):
    axes = zip(coarse[1:], layer.kernel, layer.stride, layer.padding, layer.dilation, strict=True)
    spans = [range(o * s - p, o * s - p + k * d, d) for o, k, s, p, d in axes]
    return itertools.product(coarse[:1], *spans)


def check(out, leaf, values, twin, dtype):
    """A gradient is divided among its rows, rounded, and then summed and rounded again."""
    grad = torch.randn_like(out)
    assert out.dtype == dtype
    assert_near(out, values.detach(), dtype)
    (ours,), (theirs,) = (
        torch.autograd.grad(out, leaf, grad),
        torch.autograd.grad(values, twin, grad.cpu().double()),
    )
    assert_near(ours, theirs, dtype, roundings=2)


def check_pool(backend, layer, reduction, dtype, channels, duplicates=0):
    backend.require(dtype)
    x = random_tensor(50, layer.shape, channels, backend.device, dtype, 2, duplicates)
    twin, geometry = (
        exact(x.features.requires_grad_()),
        (layer.stride, layer.padding, layer.dilation),
    )
    out = POOLS[reduction](x, layer.kernel, *geometry)
    _, coords = layer.expected(twin[:, :1], x.coords.cpu(), 2, twin.new_ones(1, *layer.kernel, 1))
    assert torch.equal(out.coords.cpu(), coords)
    sites = by_site(twin, x.coords, reduction)
    held = [[sites[s] for s in window(layer, o) if s in sites] for o in coords.tolist()]
    values = torch.stack([reduced(torch.stack(rows), reduction) for rows in held])
    check(out.features, x.features, values, twin, dtype)
    backend.assert_ran(*["reduce_neighbours"] * (dtype != torch.float64))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("reduction", POOLS)
def test_random_geometry(backend, reduction, seed):
    check_pool(backend, Layer.random("strided", seed), reduction, torch.float32, 5, 9 * (seed >= 4))


@pytest.mark.parametrize("channels", [1, 16, 150])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", POOLS)
def test_dtypes_and_widths(backend, reduction, dtype, channels):
    check_pool(backend, Layer.usual("strided", 5), reduction, dtype, channels)


def test_full_grid_matches_torch(backend):
    dense = torch.randn(2, 3, 4, 6, 5, device=backend.device)
    x = vt.SparseTensor.from_dense(dense)
    assert torch.equal(vt.nn.SparseMaxPool(2)(x).dense(), F.max_pool3d(dense, 2))
    mean = F.avg_pool3d(dense, 3, 2, 1, count_include_pad=False)
    torch.testing.assert_close(vt.nn.SparseAvgPool(3, 2, 1)(x).dense(), mean)
    assert torch.equal(vt.nn.SparseUnpool(2)(x).dense(), F.interpolate(dense, scale_factor=2))
    torch.testing.assert_close(vt.nn.GlobalPool()(x), dense.mean((2, 3, 4)))


def test_negative_tied_and_special_values(backend):
    values = [-3, -2, 5, 5, math.nan, 1, -math.inf, -math.inf, 7]
    x = sparse([(0, i) for i in range(9)], values, (9,), backend.device)
    x.features.requires_grad_()
    out = vt.sparse_max_pool(x, 2).features
    out.backward(torch.ones_like(out))
    assert str(out[:, 0].tolist()) == "[-2.0, 5.0, nan, -inf]"
    assert x.features.grad[:, 0].tolist() == [0, 1, 0.5, 0.5, 1, 0, 0.5, 0.5, 0]
    assert vt.sparse_avg_pool(x, 2).features.isnan()[:, 0].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("seed", range(6))
def test_unpool_onto(backend, seed):
    layer = Layer.random("inverse", seed)
    x, _, _, onto = layer.inputs(backend.device, torch.float32, 5, 1, 40, duplicates=seed % 2 * 5)
    twin = exact(x.features.requires_grad_())
    out = vt.sparse_unpool(x, layer.kernel, layer.stride, layer.padding, layer.dilation, onto=onto)
    held = {}
    for coarse, row in by_site(twin, x.coords, "mean").items():
        for site in window(layer, coarse):
            held.setdefault(site, []).append(row)
    rows = [held.get(tuple(site), [twin[0] * 0]) for site in onto.coords.tolist()]
    assert torch.equal(out.coords, onto.coords)
    values = torch.stack([torch.stack(each).mean(0) for each in rows])
    check(out.features, x.features, values, twin, torch.float32)
    backend.assert_ran("reduce_neighbours")


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_global_pool(backend, reduction, dtype, is_grouped):
    backend.require(dtype)
    coords = torch.tensor([[0, 1]] * 150 + [[2, 0]] * 2 + [[3, 1]] * 40)
    coords = coords if is_grouped else coords[torch.randperm(192)]
    features = (torch.randn(192, 5) - 4).to(backend.device, dtype).requires_grad_()
    twin = exact(features)
    out = vt.global_pool(vt.SparseTensor(features, coords.to(backend.device), (2,), 5), reduction)
    samples = [twin[coords[:, 0] == sample] for sample in range(5)]
    values = torch.stack([reduced(s, reduction) if len(s) else s.sum(0) for s in samples])
    check(out, features, values, twin, dtype)
    indexing = ["index_sorted"] * is_grouped
    backend.assert_ran(*indexing, "reduce_segments", "join_parts", "spread_shares")


@pytest.mark.parametrize("width", [1, 21])
def test_global_max_shares_its_gradient_among_ties_and_nans(backend, width):
    """A sample has more parts than one tile joins."""
    x = random_tensor(4200, (70, 70), width, backend.device)
    features = x.features.round().clamp(max=1)
    features[[7, 4199], 0] = torch.nan
    out = vt.global_pool(x.with_features(features.requires_grad_()), "max")
    out.backward(torch.full_like(out, 6))
    tied = (features == 1).cpu()
    tied[:, 0] = features[:, 0].isnan().cpu()
    assert out[0, 0].isnan() and out[0, 1:].tolist() == [1] * (width - 1)
    assert torch.equal(features.grad.cpu(), tied * (torch.tensor(6.0) / tied.sum(0)))
    backend.assert_ran("reduce_segments", "join_parts", "spread_shares")


def test_global_mean_of_many_halves(device):
    x = random_tensor(200_000, (500, 500), 3, device, torch.float16, 2)
    x = x.with_features(x.features + 100)
    samples = [x.features[x.coords[:, 0] == sample].double().mean(0) for sample in range(2)]
    assert_near(vt.global_pool(x), torch.stack(samples), torch.float16)


OPERATORS = {
    "max": lambda x: vt.sparse_max_pool(x, 3, 2, 1).features,
    "mean": lambda x: vt.sparse_avg_pool(x, 2).features,
    "unpool": lambda x: vt.sparse_unpool(x, 2).features,
    "global max": lambda x: vt.global_pool(x, "max"),
    "global mean": vt.global_pool,
    "add": lambda x: vt.sparse_add(x, x).features,
    "cat": lambda x: vt.sparse_cat(x, x).features,
    "prune": lambda x: vt.prune(x, x.features[:, 0] > 0).features,
    "sample": lambda x: vt.sample_voxels(x, torch.full((2, 2), 1.7, device=x.device)),
    "depthwise": lambda x: vt.sparse_conv(x, x.features.new_ones(4, 2, 2, 1), groups=4).features,
    "grouped": lambda x: vt.sparse_conv(x, x.features.new_ones(4, 2, 2, 2), groups=2).features,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_no_rows(backend, name):
    x = random_tensor(0, (4, 4), 4, backend.device)
    out = OPERATORS[name](x.with_features(x.features.requires_grad_()))
    assert not out.any()
    out.sum().backward()
    assert x.features.grad.shape == (0, 4)


@pytest.mark.parametrize("name", OPERATORS)
def test_views_and_rulebooks_from_inference_mode(backend, name):
    x = random_tensor(12, (4, 4), 4, backend.device, duplicates=3)
    with torch.inference_mode():
        OPERATORS[name](x)
    results = []
    for features in x.features.clone(), x.features.T.contiguous().T:
        out = OPERATORS[name](x.with_features(features.requires_grad_()))
        grad = out.detach().T.contiguous().T if results else out.detach()
        results.append((out, *torch.autograd.grad(out, features, grad)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("name", OPERATORS)
def test_gradcheck_and_second_derivative(device, name):
    x = random_tensor(9, (4, 4), 4, device, torch.float64, duplicates=2)
    features = x.features.requires_grad_()

    def run(features):
        return OPERATORS[name](x.with_features(features))

    assert torch.autograd.gradcheck(run, features)
    if name in ("global max", "global mean", "prune"):
        assert torch.autograd.gradgradcheck(run, features)
    else:
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(run(features).sum(), features, create_graph=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_large_inputs_repeat_and_match_the_portable_path(gpu, name):
    x = random_tensor(150_000, (600, 500), 4, "cpu", duplicates=500)

    def step(x):
        features = x.features.detach().requires_grad_()
        out = OPERATORS[name](vt.SparseTensor(features, x.coords, x.shape, 1))
        return out.detach(), *torch.autograd.grad(out, features, out.detach())

    first = step(x.to(gpu.device))
    for ours, theirs in zip(first, step(x.to(torch.float64)), strict=True):
        assert (ours.cpu() - theirs).abs().max() <= 1e-5 * theirs.abs().max()
    for _ in range(5):
        assert all(map(torch.equal, step(x.to(gpu.device)), first))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: vt.sparse_max_pool(x.features, 2), TypeError, "x must be a SparseTensor"),
        (lambda x: vt.sparse_avg_pool(x.to(torch.int32), 2), TypeError, "x.features must be"),
        (lambda x: vt.sparse_max_pool(x, 2, 0), ValueError, "stride must lie in"),
        (lambda x: vt.sparse_unpool(x, 2, onto=x), ValueError, "does not give the shape of x"),
        (lambda x: vt.global_pool(x, "min"), ValueError, "reduce must be"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(random_tensor(3, (4, 4), 1, "cpu"))
