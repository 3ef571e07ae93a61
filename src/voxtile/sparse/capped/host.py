"""Capped voxelization in NumPy, whose sort and indexing are several times faster than PyTorch's.

Fresh memory is half of the cost, so arrays are narrow, reused, and freed step by step.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.sparse.capped.bins import SAMPLE, Binning, Bins, checked_seats
from voxtile.sparse.lattice import Lattice

Indices = NDArray[Any]


def _keys(positions: NDArray[Any], lattice: Lattice) -> tuple[Indices, Indices]:
    """The keys of the cells of the points inside the grid, and those points."""
    count, real = len(positions), positions.dtype.type
    keys, inside = np.zeros(count, np.int64), np.ones(count, bool)
    quotients, cells = np.empty(count, real), np.empty(count, np.int32)
    with np.errstate(invalid="ignore", over="ignore"):
        for column, low, size, extent in zip(positions.T, *lattice, strict=True):
            np.subtract(column, real(low), out=quotients)
            quotients /= real(size)
            np.copyto(cells, quotients, "unsafe")
            inside &= (quotients >= 0) & (quotients < 2.0**31) & (cells < extent)
            keys *= extent
            keys += cells
    points = np.flatnonzero(inside)
    return keys.take(points), points


def _sorted(keys: Indices, key_limit: int, values: Indices, limit: int) -> tuple[Indices, Indices]:
    """int64 keys and their ascending values, stably sorted by key. Both may be overwritten."""
    bits = limit.bit_length()
    if key_limit << bits > 2**63:
        order = np.argsort(keys, kind="stable")
        return keys[order], values[order]
    keys <<= bits
    keys |= values
    keys.sort()
    np.bitwise_and(keys, (1 << bits) - 1, out=values, casting="unsafe")
    keys >>= bits
    return keys, values


def _runs(positions: NDArray[Any], lattice: Lattice) -> tuple[Indices, Indices, Indices]:
    """The points inside the grid in runs of one cell, each run's start, and its key."""
    keys, points = _keys(positions, lattice)
    keys, points = _sorted(keys, math.prod(lattice.shape), points, len(positions))
    is_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_start[1:])
    starts = np.flatnonzero(is_start)
    return points, starts, keys.take(starts)


def _spans(starts: Indices, lengths: Indices, steps: Indices) -> Indices:
    """The ranges that have these starts and lengths, end to end. `steps` counts up to their sum."""
    spans = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    spans += steps
    return spans


def bin_points(cloud: Tensor, binning: Binning, sample: int, with_places: bool) -> Bins:
    lattice, max_voxels, max_points, columns = binning
    points, (count, width) = cloud.cpu(), cloud.shape
    positions = points[:, : len(lattice.shape)].to(widened(points.dtype)).numpy()
    order, starts, keys = _runs(positions, lattice)
    lengths, numbers = np.diff(starts, append=len(order)), np.arange(len(starts))
    _, runs = _sorted(order.take(starts).astype(np.int64), count, numbers.copy(), len(starts))
    runs, numbers = runs[:max_voxels], numbers[:max_voxels]
    voxel_of_run, rows = np.full(len(starts), -1, np.int32), np.full(count, -1)
    voxel_of_run[runs] = numbers
    rows[order] = np.repeat(voxel_of_run, lengths)

    counts = lengths.take(runs).clip(max=max_points)
    steps = np.arange(counts.sum(), dtype=np.int32)
    members = order.take(_spans(starts.take(runs), counts, steps))
    seats = _spans(numbers * max_points, counts, steps)
    # As opaque items, whole rows move at once, whatever their dtype.
    row = np.dtype((np.void, width * points.itemsize))
    items = points.contiguous().view(-1).view(torch.uint8).numpy().view(row)
    padded = np.zeros(checked_seats(len(runs), max_points), row)
    padded.put(seats, items.take(members))
    places = np.full(count if with_places else 0, -1)
    if with_places:
        places[members] = seats

    def tensor(array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(cloud.device)

    binned = tensor(padded.view(np.uint8)).view(cloud.dtype) if len(runs) else cloud.new_empty(0)
    return Bins(
        binned.view(len(runs), max_points, width),
        tensor(_coords(keys.take(runs), lattice.shape, columns, sample)),
        tensor(counts.astype(np.int32)),
        tensor(rows),
        tensor(places) if with_places else None,
    )


def _coords(
    keys: Indices, shape: tuple[int, ...], columns: tuple[int, ...], sample: int
) -> Indices:
    coords = np.empty((len(keys), len(columns)), np.int32)
    if SAMPLE in columns:
        coords[:, columns.index(SAMPLE)] = sample
    for axis in reversed(range(len(shape))):
        outer = keys // max(shape[axis], 1)
        coords[:, columns.index(axis)] = keys - outer * shape[axis]
        keys = outer
    return coords
