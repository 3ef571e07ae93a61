"""Capped voxelization against a loop over the points."""

import math

import numpy as np
import pytest
import torch

import voxtile as vt


def one_by_one(points, sizes, low, shape, max_points, max_voxels):
    wide = points.numpy() if points.dtype == torch.float64 else points.float().numpy()
    cells = (wide[:, : len(shape)] - np.array(low, wide.dtype)) / np.array(sizes, wide.dtype)
    voxels, rows = {}, []
    for point, cell in enumerate(map(tuple, np.floor(cells).tolist())):
        if all(0 <= c < n for c, n in zip(cell, shape, strict=True)) and len(voxels) < max_voxels:
            voxels.setdefault(cell, (len(voxels), []))
        row, members = voxels.get(cell, (-1, []))
        rows.append(row)
        members.append(point)
    padded = points.new_zeros(len(voxels), max_points, points.shape[1])
    for row, members in voxels.values():
        padded[row, : len(members)] = points[members[:max_points]]
    counts = [min(len(members), max_points) for _, members in voxels.values()]
    return padded, [[0, *cell] for cell in voxels], counts, rows


def line(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device)[:, None]


@pytest.mark.parametrize(("max_points", "max_voxels"), [(1, 10_000), (4, 50), (40, 10_000)])
@pytest.mark.parametrize(
    ("axes", "dtype"),
    [
        (1, torch.float32),
        (2, torch.float16),
        (3, torch.float32),
        (3, torch.bfloat16),
        (4, torch.float64),
    ],
    ids=str,
)
def test_against_a_loop(backend, axes, dtype, max_points, max_voxels):
    backend.require(dtype)
    points = torch.randn(1100, 5).to(dtype)
    points[::50, 0], points[1::50, axes - 1] = math.nan, -math.inf
    sizes, shape = (0.3, 0.5, 0.7, 1)[:axes], (10, 6, 5, 3)[:axes]
    view = points.to(backend.device).T.contiguous().T
    voxels = vt.voxelize_capped(view, sizes, (-1, 2), max_points, max_voxels)
    padded, *rest = one_by_one(points, sizes, -1, shape, max_points, max_voxels)
    assert voxels.shape == shape
    assert torch.equal(voxels.points.cpu(), padded)
    assert [voxels.coords.tolist(), voxels.counts.tolist(), voxels.rows.tolist()] == rest
    backend.assert_ran("enter_points", "number_voxels", "seat_points", "gather_points")


def test_first_come_first_kept(backend):
    points = line([2.5, 0.5, 2.6, 1.5, 2.7, 0.6], backend.device).requires_grad_()
    voxels = vt.voxelize_capped(points, 1, (0, 4), max_points=2, max_voxels=2)
    assert voxels.coords.tolist() == [[0, 2], [0, 0]]
    assert torch.equal(voxels.points.flatten(0, 1), points[[0, 2, 1, 5]])
    assert voxels.rows.tolist() == [0, 1, 0, -1, 0, 1]
    (voxels.tensor.features[:, 0] * points.new_tensor([2, 4])).sum().backward()
    assert points.grad[:, 0].tolist() == [1, 2, 1, 0, 0, 2]


@pytest.mark.parametrize(
    ("bounds", "size", "x", "cell"),
    [
        ((-76.8, 76.8), 0.32, 76.799995, None),
        ((-10, 40), 0.16, 39.95, 312),
        ((0, 2), 0.1, 1.3, 12),
        ((0, 2), 0.1, 0.7, 7),
        ((0, 2), 1, -1e-40, None),
        ((0, 2), 1, 1e30, None),
    ],
)
def test_cell_at_an_edge(backend, bounds, size, x, cell):
    voxels = vt.voxelize_capped(line([x], backend.device), size, bounds, 1)
    assert voxels.coords.tolist() == ([] if cell is None else [[0, cell]])


def test_grid_of_nearly_2_to_the_63_cells(backend):
    points = torch.tensor([[1999999.5] * 3, [0.5] * 3, [1999999.25] * 3], device=backend.device)
    voxels = vt.voxelize_capped(points, 1, (0, 2_000_000), 3)
    assert voxels.coords.tolist() == [[0, *[1999999] * 3], [0] * 4]
    assert (voxels.counts.tolist(), voxels.rows.tolist()) == ([2, 1], [0, 1, 0])


def test_each_cloud_has_its_own_cap(backend):
    clouds = [line(v, backend.device) for v in ([2.5, 0.5, 1.5], [], [9], [1.25, 1.75, 0.5])]
    voxels = vt.voxelize_capped(clouds, 1, (0, 3), 2, 2)
    assert voxels.rows.tolist() == [0, 1, -1, -1, 2, 2, 3]
    assert voxels.tensor.dense()[:, 0].tolist() == [[0.5, 0, 2.5], [0] * 3, [0] * 3, [0.5, 1.5, 0]]


def test_one_crowded_voxel(device):
    points = torch.rand(250_000, 3, device=device)
    assert torch.equal(vt.voxelize_capped(points, 1, (0, 1), 100).points[0], points[:100])


@pytest.mark.parametrize("count", [300_000, 3_000_000])
def test_same_bits_on_cpu_and_gpu(gpu, count):
    points, rest = torch.randn(count, 4) * 3, (0.3, (-6, 6), 7, 30_000)
    expected = vt.voxelize_capped(points, *rest)
    for _ in range(3):
        voxels = vt.voxelize_capped(points.to(gpu.device), *rest)
        for name in "points", "coords", "counts", "rows":
            assert torch.equal(getattr(voxels, name).cpu(), getattr(expected, name))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": torch.eye(3).long()}, TypeError, "points must be floating point"),
        ({"voxel_size": 1e-10}, ValueError, "too small for this extent"),
        ({"bounds": (1, 0)}, ValueError, "low < high"),
        ({"max_points": 0}, ValueError, r"1\.\.4096"),
        ({"max_points": 2.5}, TypeError, "must hold integers"),
        ({"max_voxels": -1}, ValueError, "0 or more"),
    ],
)
def test_refusals(change, error, message):
    arguments = {"points": torch.eye(3), "voxel_size": 1, "bounds": (0, 2), "max_points": 2}
    with pytest.raises(error, match=message):
        vt.voxelize_capped(**arguments | change)
