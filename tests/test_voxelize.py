"""Voxelization against NumPy, and at the edges of floating point."""

import math
from collections import defaultdict

import numpy as np
import pytest
import torch

import voxtile as vt


def line(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device)[:, None]


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_against_numpy(backend, dtype, reduce, bounded):
    random = np.random.default_rng(0)
    points, batch = random.normal(size=(2000, 5)).astype(dtype), random.integers(3, size=2000)
    points[::50, 1], points[1::50, 2] = np.nan, -np.inf
    sizes, bounds = (0.3, 0.5, 0.7), ((-1, -2, -1.5), (1, 1.1, 2)) if bounded else None
    wide = points[:, :3].astype(np.promote_types(dtype, np.float32))
    finite = np.isfinite(wide).all(1)
    low = np.array(bounds[0], wide.dtype) if bounded else wide[finite].min(0)
    cells = np.floor((wide - low) / np.array(sizes, wide.dtype))
    shape = (7, 7, 5) if bounded else tuple(cells[finite].max(0) + 1)
    members = defaultdict(list)
    for point in np.flatnonzero(((cells >= 0) & (cells < shape)).all(1)):
        members[batch[point], *cells[point]].append(point)
    sites = sorted(members)
    rows = np.full(2000, -1)
    for row, site in enumerate(sites):
        rows[members[site]] = row
    features = [getattr(points[members[site]].astype(np.float64), reduce)(0) for site in sites]

    points, batch = (
        torch.from_numpy(points).to(backend.device),
        torch.from_numpy(batch).to(backend.device),
    )
    voxels = vt.voxelize(points, sizes, bounds, batch=batch, reduce=reduce)
    x, found_rows = voxels
    assert (x.shape, x.batch_size) == (shape, 3)
    assert x.coords.tolist() == [list(site) for site in sites]
    assert found_rows.tolist() == rows.tolist()
    assert voxels.counts.tolist() == [len(members[site]) for site in sites]
    assert voxels.origin.tolist() == low.tolist()
    torch.testing.assert_close(x.features.cpu(), torch.from_numpy(np.array(features, dtype)))
    backend.assert_ran("key_points", "list_runs", "reduce_segments")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_same_bits_on_cpu_and_gpu(gpu, reduce, dtype):
    points = (torch.randn(300_000, 4, dtype=torch.float64) * 3).to(dtype)
    expected = vt.voxelize(points, 0.3, reduce=reduce)
    for _ in range(3):
        x, rows = vt.voxelize(points.to(gpu.device), 0.3, reduce=reduce)
        assert torch.equal(rows.cpu(), expected.rows)
        assert torch.equal(x.coords.cpu(), expected.tensor.coords)
        assert torch.equal(x.features.cpu(), expected.tensor.features)


@pytest.mark.parametrize(
    ("bounds", "size", "x", "cells", "cell"),
    [
        ((-76.8, 76.8), 0.32, 76.799995, 480, None),  # inside, yet its quotient is 480.00003
        ((-10, 40), 0.16, 39.95, 313, 312),
        ((0, 2), 0.1, 1.3, 20, 12),  # multiplying by the reciprocal gives 13
        ((0, 2), 0.1, 0.7, 20, 7),  # float64 gives 6
    ],
)
def test_cell_at_an_edge(backend, bounds, size, x, cells, cell):
    tensor = vt.voxelize(line([x], backend.device), size, bounds).tensor
    assert tensor.shape == (cells,)
    assert tensor.coords.tolist() == ([] if cell is None else [[0, cell]])


def test_survey_coordinates(backend):
    points = line([5000000.01, 5000000.11], backend.device, torch.float64)
    x, rows = vt.voxelize(points, 0.05)
    assert rows.tolist() == [0, 1]
    assert torch.equal(x.features, points)


def test_dropped_points(backend):
    voxels = vt.voxelize(line([-0.5, 0, 4, math.nan, math.inf, 1e30], backend.device), 1, (0, 4))
    assert voxels.rows.tolist() == [-1, 0, -1, -1, -1, -1]
    labels = voxels.to_points(torch.tensor([7], device=backend.device), fill=-100)
    assert labels.tolist() == [-100, 7, -100, -100, -100, -100]


@pytest.mark.parametrize(
    ("values", "bounds"), [([9.0] * 10, (0, 4)), ([math.nan], None), ([], None), ([], (0, 4))]
)
def test_no_voxels(backend, values, bounds):
    voxels = vt.voxelize(line(values, backend.device), 1, bounds)
    assert (voxels.tensor.features.shape, voxels.tensor.batch_size) == ((0, 1), 1)
    assert voxels.rows.tolist() == [-1] * len(values)
    out = vt.sparse_conv(voxels.tensor, torch.ones(2, 1, 1, device=backend.device))
    assert voxels.to_points(out.features).tolist() == [[0, 0]] * len(values)


def test_one_crowded_voxel(device):
    points = torch.rand(250_000, 3, device=device)
    voxels = vt.voxelize(points, 1)
    assert voxels.counts.tolist() == [250_000]
    assert torch.equal(voxels.tensor.features[0], points.double().mean(0).float())


def test_list_of_clouds(backend):
    clouds = [line(values, backend.device) for values in ([0, 1.5], [], [1.2], [])]
    x, rows = vt.voxelize(clouds, 1, features=[cloud * 0 + 5 for cloud in clouds])
    assert x.dense().tolist() == [[[5, 5]], [[0, 0]], [[0, 5]], [[0, 0]]]
    assert rows.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("reduce", "expected"), [("mean", [2, 2, 0, 2, 5]), ("max", [3, 0, 0, 3, 5])]
)
def test_gradient_of_each_point(backend, reduce, expected):
    points = line([0.75, 0.25, 9, 0.75, 2.5], backend.device).requires_grad_()
    features = vt.voxelize(points, 1, (0, 4), reduce=reduce).tensor.features
    features.backward(line([6, 5], backend.device))
    assert points.grad[:, 0].tolist() == expected
    backend.assert_ran("spread_shares")


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_gradients_there_and_back(device, reduce):
    points = torch.rand(12, 2, device=device) * 3

    def there_and_back(features):
        voxels = vt.voxelize(points, 1, (0, 2), features=features, reduce=reduce)
        return voxels.to_points(voxels.tensor.features)

    features = torch.randn(12, 2, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(there_and_back, features)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": torch.eye(3).long()}, TypeError, "points must be floating point"),
        ({"points": np.eye(3)}, TypeError, "points must be a tensor"),
        ({"points": []}, ValueError, "one cloud or more"),
        ({"voxel_size": 0}, ValueError, "voxel_size must be positive"),
        ({"voxel_size": math.nan}, ValueError, "voxel_size needs one finite number"),
        ({"voxel_size": [1] * 4}, ValueError, "4 axes, but points has 3 columns"),
        ({"voxel_size": 1e-8}, ValueError, "too small for this extent"),
        ({"bounds": (0, 0, 0, 1, 1, 1)}, ValueError, r"pair \(low, high\)"),
        ({"bounds": (1, 0)}, ValueError, "low < high"),
        ({"features": torch.zeros(2, 1)}, ValueError, "features has 2 rows"),
        ({"batch": torch.tensor([0, -1, 0])}, ValueError, "batch must lie in"),
        ({"batch": torch.tensor([0, 2, 0]), "batch_size": 2}, ValueError, r"lie in 0\.\.1"),
        ({"batch": torch.zeros(3)}, TypeError, "batch must be an int32"),
        ({"reduce": "sum"}, ValueError, "reduce must be"),
    ],
)
def test_refusals(backend, change, error, message):
    arguments = {"points": torch.eye(3), "voxel_size": 1} | change
    moved = {k: v.to(backend.device) for k, v in arguments.items() if isinstance(v, torch.Tensor)}
    with pytest.raises(error, match=message):
        vt.voxelize(**arguments | moved)
