"""Capped voxelization as two compiled loops over the points, each for one thread."""

from typing import NamedTuple

import numpy as np
import torch
from numba import int64
from torch import Tensor

from voxtile.runtime.cpu_launch import (
    Bytes,
    CpuKernel,
    Floats,
    Ints,
    Longs,
    after,
    copy_bytes,
    helper,
    is_given,
    own_job,
)
from voxtile.sparse.capped.bins import Binning, Bins, checked_seats
from voxtile.sparse.capped.host import coords_of_cells
from voxtile.sparse.rulebook.cpu_hashing import new_slots, slot_of


class _Numbering(NamedTuple):
    cloud: Floats
    points: int
    width: int
    axes: int
    lows: Floats
    sizes: Floats
    shape: Ints
    max_voxels: int
    keys: Longs  # of the voxels, and at `max_voxels` their number
    slots: Ints
    size: int
    rows: Longs


@helper
def _cell_key(job: _Numbering, point: int) -> int:
    """Or -1 outside the grid."""
    key = 0
    for axis in range(job.axes):
        quotient = (job.cloud[point * job.width + axis] - job.lows[axis]) / job.sizes[axis]
        if not 0 <= quotient < job.shape[axis]:  # compared in float64, which is exact
            return -1
        key = key * job.shape[axis] + int64(quotient)
    return key


@CpuKernel
def number_cells(block: Longs) -> None:
    job, voxels = own_job(block, _Numbering), 0
    for point in range(job.points):  # apart from the search, so that its loads can overlap
        job.rows[point] = _cell_key(job, point)
    for point in range(job.points):
        key = job.rows[point]
        if key >= 0:
            slot = slot_of(key, job.keys, job.slots, job.size)
            is_new = (job.slots[slot] < 0) & (voxels < job.max_voxels)
            job.keys[voxels] = key  # in vain unless it is new, but cheaper than a branch
            job.rows[point] = job.slots[slot] = voxels if is_new else job.slots[slot]
            voxels += is_new
    job.keys[job.max_voxels] = voxels


class _Seating(NamedTuple):
    cloud: Bytes
    points: int
    row_bytes: int
    rows: Longs
    max_points: int
    counts: Ints
    padded: Bytes
    places: Longs


@CpuKernel
def fill_seats(block: Longs) -> None:
    job = own_job(block, _Seating)
    for point in range(job.points):
        voxel = job.rows[point]
        if voxel >= 0 and job.counts[voxel] < job.max_points:
            place = voxel * job.max_points + job.counts[voxel]
            job.counts[voxel] += 1
            seat, row = after(job.padded, place * job.row_bytes), point * job.row_bytes
            copy_bytes(seat, after(job.cloud, row), job.row_bytes)
            if is_given(job.places):
                job.places[point] = place


def bin_points(cloud: Tensor, binning: Binning, sample: int, with_places: bool) -> Bins:
    lattice, max_voxels, max_points, _ = binning
    cloud, (count, width) = cloud.contiguous(), cloud.shape
    lows, sizes = cloud.new_tensor(lattice[:2], dtype=torch.float64).float()
    shape, most = cloud.new_tensor(lattice.shape, dtype=torch.int32), min(max_voxels, count)
    keys, rows = (cloud.new_empty(size, dtype=torch.int64) for size in (most + 1, count))
    slots, cells = new_slots(most), (len(shape), lows, sizes, shape)
    number_cells.launch(
        _Numbering(cloud.float(), count, width, *cells, most, keys, slots, len(slots), rows)
    )

    voxels, row_bytes = int(keys[most]), width * cloud.itemsize
    seats = checked_seats(voxels, max_points)
    # Unlike PyTorch's, NumPy's zeros come from the system, in huge pages where it has them.
    zeros = np.zeros(max(seats, 1) * row_bytes, np.uint8)
    padded = torch.from_numpy(zeros).view(cloud.dtype)[: seats * width]
    counts = cloud.new_zeros(voxels, dtype=torch.int32)
    places = torch.full_like(rows, -1) if with_places else None
    fill_seats.launch(_Seating(cloud, count, row_bytes, rows, max_points, counts, padded, places))
    coords = torch.from_numpy(coords_of_cells(keys.numpy()[:voxels], binning, sample))
    return Bins(padded.view(voxels, max_points, width), coords, counts, rows, places)
