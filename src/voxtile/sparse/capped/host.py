"""Capped voxelization in NumPy."""

import numpy as np
import torch
from torch import Tensor

from voxtile.sparse.capped.bins import SAMPLE, Binning, Bins, checked_seats
from voxtile.sparse.geometry import key_digits
from voxtile.sparse.host_cells import Array, cell_runs, position_columns, run_values, stably_sorted


def _spans(starts: Array, lengths: Array, steps: Array) -> Array:
    """The ranges that have these starts and lengths, end to end. `steps` counts up to their sum."""
    spans = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    spans += steps
    return spans


def bin_points(cloud: Tensor, binning: Binning, sample: int, with_places: bool) -> Bins:
    lattice, max_voxels, max_points, _ = binning
    points, (count, width) = cloud.cpu(), cloud.shape
    order, starts, keys = cell_runs(position_columns(points, len(lattice.shape)), lattice)
    lengths, numbers = np.diff(starts, append=len(order)), np.arange(len(starts))
    _, runs = stably_sorted(order.take(starts).astype(np.int64), count, numbers.copy(), len(starts))
    runs, numbers = runs[:max_voxels], numbers[:max_voxels]
    voxel_of_run = np.full(len(starts), -1, np.int32)
    voxel_of_run[runs] = numbers
    rows = run_values(voxel_of_run, order, lengths, count)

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

    def tensor(array: Array) -> Tensor:
        return torch.from_numpy(array).to(cloud.device)

    binned = tensor(padded.view(np.uint8)).view(cloud.dtype) if len(runs) else cloud.new_empty(0)
    return Bins(
        binned.view(len(runs), max_points, width),
        tensor(coords_of_cells(keys.take(runs), binning, sample)),
        tensor(counts.astype(np.int32)),
        tensor(rows),
        tensor(places) if with_places else None,
    )


def coords_of_cells(keys: Array, binning: Binning, sample: int) -> Array:
    digits = key_digits(keys, binning.lattice.shape)
    coords = np.empty((len(keys), len(binning.columns)), np.int32)
    for column, axis in enumerate(binning.columns):
        coords[:, column] = sample if axis == SAMPLE else digits[axis]
    return coords
