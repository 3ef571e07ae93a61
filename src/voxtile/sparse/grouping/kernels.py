"""Grouping on a GPU: keys, PyTorch's stable sort, and a prefix sum over the runs of equal keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel
from voxtile.sparse import cells
from voxtile.sparse.cells import CELLS, FIELDS, LOW, SIZE
from voxtile.sparse.geometry import MAX_AXES, MAX_CELLS
from voxtile.sparse.grouping.host import Groups
from voxtile.sparse.lattice import Lattice
from voxtile.sparse.scanning import count_before
from voxtile.sparse.segments import Segments

POINTS = tl.constexpr(1024)
DROPPED = tl.constexpr(MAX_CELLS)  # the key that sorts last
# The int64 report, which starts as -1. It holds the lowest sample less one.
TICKET, VOXELS, LAST_KEPT, HIGHEST_SAMPLE, LOWEST_SAMPLE, SHAPE = map(tl.constexpr, range(6))


@triton.jit
def _finite(
    cloud: tl.tensor, point: tl.tensor, count: tl.tensor, AXES: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    finite = point < count
    for axis in tl.static_range(AXES):
        finite &= tl.abs(cells.position(cloud, point, point < count, axis, WIDTH)) < float("inf")
    return finite


@Kernel
def measure_points(
    cloud: tl.tensor, count: tl.int32, lattice: tl.tensor, AXES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Leave the lowest position as the lattice's LOW, and the highest in place of its CELLS."""
    point = tl.program_id(0) * POINTS + tl.arange(0, POINTS)
    finite = _finite(cloud, point, count, AXES, WIDTH)
    for axis in tl.static_range(AXES):
        position = cells.position(cloud, point, finite, axis, WIDTH)
        lowest = tl.min(tl.where(finite, position, float("inf"))).to(tl.float64)
        highest = tl.max(tl.where(finite, position, float("-inf"))).to(tl.float64)
        tl.atomic_min(lattice + axis * FIELDS + LOW, lowest, sem="relaxed")
        tl.atomic_max(lattice + axis * FIELDS + CELLS, highest, sem="relaxed")


@Kernel
def key_points(
    cloud: tl.tensor,
    count: tl.int32,
    lattice: tl.tensor,
    samples: tl.tensor,
    keys: tl.tensor,
    report: tl.tensor,
    origin: tl.tensor,
    MEASURED: tl.constexpr,
    AXES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    point = tl.program_id(0) * POINTS + tl.arange(0, POINTS)
    key, kept = tl.zeros((POINTS,), tl.int64), _finite(cloud, point, count, AXES, WIDTH)
    if samples is not None:
        key = tl.load(samples + tl.minimum(point, count - 1)).to(tl.int64)
        tl.atomic_max(report + HIGHEST_SAMPLE, tl.max(key), sem="relaxed")
        tl.atomic_min(report + LOWEST_SAMPLE, tl.min(key) - 1, sem="relaxed")
    for axis in tl.static_range(AXES):
        fields = lattice + axis * FIELDS
        low, size, extent = tl.load(fields + LOW), tl.load(fields + SIZE), tl.load(fields + CELLS)
        position = cells.position(cloud, point, kept, axis, WIDTH)
        if MEASURED:
            low = tl.where(low < float("inf"), low, 0)
            extent = cells.cell(extent.to(position.dtype), low, size) + 1
        cell, extent = cells.cell(position, low, size), extent.to(tl.int64)
        key, kept = key * extent + cell, kept & (cell >= 0) & (cell < extent)
        tl.store(report + SHAPE + axis, extent, tl.program_id(0) == 0)
        tl.store(origin + axis, low, tl.program_id(0) == 0)
    tl.store(keys + point, tl.where(kept, key, DROPPED), point < count)


@triton.jit
def _runs(keys: tl.tensor, count: tl.tensor) -> tl.tuple:
    """This program's places, their sorted keys, and where a run of kept points starts and ends."""
    place = tl.program_id(0) * POINTS + tl.arange(0, POINTS)
    key = tl.load(keys + place, place < count, other=DROPPED)
    before = tl.load(keys + place - 1, (place > 0) & (place < count), other=DROPPED)
    after = tl.load(keys + place + 1, place + 1 < count, other=DROPPED)
    return place, key, (key != DROPPED) & (key != before), (key != DROPPED) & (after == DROPPED)


@Kernel
def count_runs(keys: tl.tensor, count: tl.int32, report: tl.tensor, bases: tl.tensor) -> None:
    place, _, starts, is_last = _runs(keys, count)
    count_before(starts.to(tl.int32), bases, report + TICKET, report + VOXELS, POINTS)
    tl.atomic_max(report + LAST_KEPT, tl.max(tl.where(is_last, place, -1)), sem="relaxed")


@Kernel
def list_runs(
    keys: tl.tensor,
    count: tl.int32,
    report: tl.tensor,
    bases: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    coords: tl.tensor,
    AXES: tl.constexpr,
) -> None:
    place, key, starts, _ = _runs(keys, count)
    voxel = (tl.load(bases + tl.program_id(0)) + tl.cumsum(starts.to(tl.int32), 0) - 1).to(tl.int64)
    point = tl.load(order + place, place < count)
    tl.store(rows + point, tl.where(key != DROPPED, voxel, -1), place < count)
    tl.store(offsets + voxel, place, starts)
    tl.store(offsets + tl.load(report + VOXELS), tl.load(report + LAST_KEPT) + 1)
    for axis in tl.static_range(AXES, 0, -1):
        extent = tl.maximum(tl.load(report + SHAPE + axis - 1), 1)
        tl.store(coords + voxel * (1 + AXES) + axis, key % extent, starts)
        key //= extent
    tl.store(coords + voxel * (1 + AXES), key, starts)


def group(
    cloud: Tensor, samples: Tensor | None, sizes: tuple[float, ...], lattice: Lattice | None
) -> Groups:
    """As the host's `group`, for one point or more."""
    cloud, (count, width), axes = cloud.contiguous(), cloud.shape, len(sizes)
    programs, constants = ceil_div(count, POINTS.value), {"AXES": axes, "WIDTH": width}
    unmeasured = Lattice((math.inf,) * axes, sizes, (-math.inf,) * axes)  # type: ignore[arg-type]
    fields = cells.on_device(lattice or unmeasured, cloud.device)
    if lattice is None:
        fields = fields.clone()
        measure_points(programs, cloud, count, fields, **constants)
    report = cloud.new_full((SHAPE.value + MAX_AXES,), -1, dtype=torch.int64)
    keys, origin = report.new_empty(count), cloud.new_empty(axes, dtype=widened(cloud.dtype))
    key_points(
        programs,
        *(cloud, count, fields, samples if samples is None else samples.contiguous()),
        *(keys, report, origin),
        MEASURED=lattice is None,
        **constants,
    )
    keys, order = torch.sort(keys, stable=True)
    runs = keys, count, report, report.new_empty(programs, dtype=torch.int32)
    count_runs(programs, *runs)
    _, voxels, last_kept, highest, lowest, *shape = report.tolist()

    rows, offsets = report.new_empty(count), report.new_empty(voxels + 1)
    coords = report.new_empty(voxels, 1 + axes, dtype=torch.int32)
    list_runs(programs, *runs, order, rows, offsets, coords, AXES=axes)
    used = range(1) if samples is None else range(lowest + 1, highest + 1)
    return Groups(
        Segments(rows, order[: last_kept + 1], offsets), coords, origin, shape[:axes], used
    )
