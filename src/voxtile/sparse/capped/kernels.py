"""Capped voxelization on a GPU, with no sort and nothing that depends on timing.

A hash table finds each cell's first point. A prefix sum over those points numbers the voxels. Each
point then sinks through its voxel's slots by atomic minima, which leaves the earliest in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse import cells
from voxtile.sparse.capped import bins
from voxtile.sparse.capped.bins import Binning, Bins
from voxtile.sparse.cells import CELLS, FIELDS, LOW, SIZE
from voxtile.sparse.rulebook import hashing
from voxtile.sparse.scanning import count_before

SAMPLE = tl.constexpr(bins.SAMPLE)
SEARCH_POINTS = tl.constexpr(hashing.LANES // 2)
SCAN_POINTS = tl.constexpr(1024)
GATHER_ELEMENTS = 2048


@triton.jit
def _cell(
    cloud: tl.tensor,
    lattice: tl.tensor,
    point: tl.tensor,
    used: tl.tensor,
    AXIS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Each point's cell on one axis, whether that is inside the grid, and the axis's size."""
    fields, position = lattice + AXIS * FIELDS, cells.position(cloud, point, used, AXIS, WIDTH)
    cell = cells.cell(position, tl.load(fields + LOW), tl.load(fields + SIZE))
    extent = tl.load(fields + CELLS).to(tl.int32)
    return cell, used & (cell >= 0) & (cell < extent), extent


@triton.jit
def _notes(work: tl.tensor, table_size: tl.tensor, count: tl.tensor) -> tl.tuple:
    """After the table lie a scan's ticket and total, each point's slot and rank, and the bases."""
    ticket = work + table_size
    point_slots = (ticket + 2).to(tl.pointer_type(tl.int32))
    return ticket, point_slots, point_slots + count, point_slots + count + count


@Kernel
def enter_points(
    cloud: tl.tensor,
    lattice: tl.tensor,
    work: tl.tensor,
    slots: tl.int32,
    table_size: tl.int64,
    count: tl.int32,
    HAS_KEYS: tl.constexpr,
    AXES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Enter the points' cells as keys or, once the table has them all, each one's first point."""
    point = tl.program_id(0) * SEARCH_POINTS + tl.arange(0, SEARCH_POINTS)
    key, inside = tl.zeros(point.shape, tl.int64), point < count
    for axis in tl.static_range(AXES):
        cell, on_axis, extent = _cell(cloud, lattice, point, point < count, axis, WIDTH)
        key, inside = key * extent + cell, inside & on_axis
    if HAS_KEYS:
        slot = hashing.find(work, slots, key, inside)
        tl.atomic_min(
            hashing.values(work, slots) + slot, point.to(tl.uint32), inside, sem="relaxed"
        )
        tl.store(_notes(work, table_size, count)[1] + point, slot, point < count)
    else:
        hashing.insert(work, slots, key, inside)


@triton.jit
def _first_of_cell(
    work: tl.tensor, slots: tl.tensor, point_slots: tl.tensor, point: tl.tensor, count: tl.tensor
) -> tl.tensor:
    return hashing.value_at(work, slots, tl.load(point_slots + point, point < count, other=-1))


@Kernel
def number_voxels(work: tl.tensor, slots: tl.int32, table_size: tl.int64, count: tl.int32) -> None:
    ticket, point_slots, ranks, bases = _notes(work, table_size, count)
    point = tl.program_id(0) * SCAN_POINTS + tl.arange(0, SCAN_POINTS)
    is_first = _first_of_cell(work, slots, point_slots, point, count) == point
    before = count_before(is_first.to(tl.int32), bases, ticket, ticket + 1, SCAN_POINTS)
    tl.store(ranks + point, before, is_first)


@Kernel
def seat_points(
    cloud: tl.tensor,
    lattice: tl.tensor,
    work: tl.tensor,
    slots: tl.int32,
    table_size: tl.int64,
    count: tl.int32,
    voxels: tl.int32,
    max_points: tl.int32,
    sample: tl.int32,
    members: tl.tensor,
    coords: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    _, point_slots, ranks, bases = _notes(work, table_size, count)
    point = tl.program_id(0) * SEARCH_POINTS + tl.arange(0, SEARCH_POINTS)
    first = _first_of_cell(work, slots, point_slots, point, count)
    voxel = tl.load(bases + first // SCAN_POINTS, first >= 0) + tl.load(ranks + first, first >= 0)
    kept, voxel = (first >= 0) & (voxel < voxels), voxel.to(tl.int64)
    tl.store(rows + point, tl.where(kept, voxel, -1), point < count)

    seat, leads = members.to(tl.pointer_type(tl.uint32)) + voxel * max_points, first == point
    tl.store(seat, point.to(tl.uint32), kept & leads)
    for column in tl.static_range(len(COLUMNS)):
        if COLUMNS[column] == SAMPLE:
            value = tl.full(point.shape, sample, tl.int32)
        else:
            value = _cell(cloud, lattice, point, kept & leads, COLUMNS[column], WIDTH)[0]
        tl.store(coords + voxel * len(COLUMNS) + column, value, kept & leads)

    carried, sinking, depth = point.to(tl.uint32), kept & ~leads, 1
    while (depth < max_points) & (tl.max(sinking.to(tl.int32)) > 0):
        carried = tl.maximum(carried, tl.atomic_min(seat + depth, carried, sinking, sem="relaxed"))
        sinking &= carried.to(tl.int32) >= 0
        depth += 1


@Kernel
def gather_points(
    cloud: tl.tensor,
    members: tl.tensor,
    seats: tl.int32,
    max_points: tl.int32,
    padded: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    WIDTH: tl.constexpr,
    SEATS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    seat = (tl.program_id(0) * SEATS + tl.arange(0, SEATS))[:, None]
    point = tl.load(members + seat, seat < seats, other=-1).to(tl.int64)
    for first in range(0, WIDTH, LANES):
        column = first + tl.arange(0, LANES)[None, :]
        values = tl.load(cloud + point * WIDTH + column, (point >= 0) & (column < WIDTH), other=0)
        place = padded + seat.to(tl.int64) * WIDTH + column
        tl.store(place, values, (seat < seats) & (column < WIDTH))
    filled = seat % max_points + 1
    following = tl.load(members + seat + 1, (point >= 0) & (filled < max_points), other=-1)
    tl.store(counts + seat // max_points, filled, (point >= 0) & (following < 0))
    if places is not None:
        tl.store(places + point, seat, point >= 0)


def bin_points(cloud: Tensor, binning: Binning, sample: int, with_places: bool) -> Bins:
    """As the host's `bin_points`, with one host read."""
    cloud, (count, width), max_points = cloud.contiguous(), cloud.shape, binning.max_points
    slots, table_size = hashing.sizes(count, 2)
    searches, scans = ceil_div(count, SEARCH_POINTS.value), ceil_div(count, SCAN_POINTS.value)
    work = cloud.new_full((table_size + 2 + count + scans,), -1, dtype=torch.int64)
    shared = cloud, cells.on_device(binning.lattice, cloud.device), work, slots, table_size, count
    axes = len(binning.lattice.shape)
    for has_keys in False, True:
        enter_points(searches, *shared, HAS_KEYS=has_keys, AXES=axes, WIDTH=width, num_warps=1)
    number_voxels(scans, *shared[2:])
    rows = work.new_empty(count)
    voxels = min(max(int(work[table_size + 1]), 0), binning.max_voxels)

    seats = bins.checked_seats(voxels, max_points)
    members = work.new_full((seats,), -1, dtype=torch.int32)
    coords = members.new_empty(voxels, len(binning.columns))
    seat_points(
        searches,
        *(*shared, voxels, max_points, sample, members, coords, rows),
        COLUMNS=binning.columns,
        WIDTH=width,
        num_warps=1,
    )
    padded, counts = cloud.new_empty(voxels, max_points, width), members.new_empty(voxels)
    places = torch.full_like(rows, -1) if with_places else None
    lanes = min(power_of_two(width), 128)
    gather_points(
        ceil_div(seats, GATHER_ELEMENTS // lanes),
        *(cloud, members, seats, max_points, padded, counts, places),
        WIDTH=width,
        SEATS=GATHER_ELEMENTS // lanes,
        LANES=lanes,
    )
    return Bins(padded, coords, counts, rows, places)
