"""Capped voxelization in NumPy, whose sort and indexing are several times faster than PyTorch's."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.sparse.capped.bins import SAMPLE, Binning, Bins, checked_seats
from voxtile.sparse.lattice import Lattice

Indices = NDArray[np.int64]


def _cells(points: Tensor, lattice: Lattice) -> tuple[list[NDArray[np.int32]], Indices]:
    """Each point's cell on every axis, and the points that lie inside the grid."""
    positions = points[:, : len(lattice.shape)].to(widened(points.dtype)).numpy()
    cells, inside = [], np.ones(len(positions), bool)
    with np.errstate(invalid="ignore", over="ignore"):
        for column, low, size, count in zip(positions.T, *lattice, strict=True):
            quotients = column - column.dtype.type(low)
            quotients /= column.dtype.type(size)
            inside &= (quotients >= 0) & (quotients < 2.0**31)
            cells.append(quotients.astype(np.int32))
            inside &= cells[-1] < count
    return cells, np.flatnonzero(inside)


def _by_cell(keys: Indices, points: Indices, cells: int, count: int) -> tuple[Indices, Indices]:
    """The keys and their points, sorted by key and then by point."""
    bits = count.bit_length()
    if cells << bits > 2**63:
        order = np.argsort(keys, kind="stable")
        return keys[order], points[order]
    keys <<= bits
    keys |= points
    keys.sort()
    points = keys & (1 << bits) - 1
    keys >>= bits
    return keys, points


def bin_points(cloud: Tensor, binning: Binning, sample: int, with_places: bool) -> Bins:
    lattice, max_voxels, max_points, columns = binning
    points, (count, width) = cloud.cpu(), cloud.shape
    cells, inside = _cells(points, lattice)
    keys = cells[0].astype(np.int64)
    for cell, size in zip(cells[1:], lattice.shape[1:], strict=True):
        keys *= size
        keys += cell
    keys, order = _by_cell(keys[inside], inside, math.prod(lattice.shape), count)

    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = np.flatnonzero(is_first)
    runs = np.arange(len(starts))
    firsts, arrival = _by_cell(order[starts], runs, count, len(runs))
    firsts, arrival = firsts[:max_voxels], arrival[:max_voxels]
    voxel_of_run = np.full(len(runs), -1)
    voxel_of_run[arrival] = runs[:max_voxels]
    run = np.cumsum(is_first) - 1
    voxels = voxel_of_run[run]
    rows = np.full(count, -1)
    rows[order] = voxels

    slots = np.arange(len(keys)) - starts[run]
    kept = np.flatnonzero((slots < max_points) & (voxels >= 0))
    slots += voxels * max_points
    slots, members = slots[kept], order[kept]
    # As opaque items, whole rows move at once, whatever their dtype.
    row_bytes = width * points.itemsize
    items = points.contiguous().view(-1).view(torch.uint8).numpy().view(f"V{row_bytes}")
    padded = np.zeros(checked_seats(len(firsts), max_points), items.dtype)
    padded[slots] = items[members]
    places = np.full(count if with_places else 0, -1)
    if with_places:
        places[members] = slots
    coords = np.empty((len(firsts), len(columns)), np.int32)
    for column, axis in zip(coords.T, columns, strict=True):
        column[:] = sample if axis == SAMPLE else cells[axis][firsts]
    counts = np.diff(starts, append=len(keys))[arrival].clip(max=max_points).astype(np.int32)

    def tensor(array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(cloud.device)

    binned = tensor(padded.view(np.uint8)).view(cloud.dtype) if len(firsts) else cloud.new_empty(0)
    return Bins(
        binned.view(len(firsts), max_points, width),
        *(tensor(coords), tensor(counts), tensor(rows)),
        tensor(places) if with_places else None,
    )
