"""Grouping in NumPy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxtile.sparse.geometry import MAX_AXIS_SIZE, key_digits
from voxtile.sparse.host_cells import Array, cell_runs, position_columns, run_values
from voxtile.sparse.lattice import Lattice
from voxtile.sparse.segments import Segments


class Groups(NamedTuple):
    """The first two mean nothing unless the samples and the shape are within their limits."""

    members: Segments
    coords: Tensor  # int32, sorted
    origin: Tensor
    shape: list[int]
    samples: range  # holds them all, and starts below 0 only if they do


def _enclosing(columns: Array, sizes: tuple[float, ...]) -> Lattice:
    """The least grid that starts at the finite points' lowest corner and holds them."""
    columns = np.ascontiguousarray(columns)
    is_finite = np.isfinite(columns).all(0)
    if not is_finite.any():
        return Lattice((0,) * len(sizes), sizes, (0,) * len(sizes))
    finite = columns if is_finite.all() else columns.compress(is_finite, axis=1)
    low = finite.min(1)
    with np.errstate(invalid="ignore", over="ignore"):
        last = np.fmin((finite.max(1) - low) / np.array(sizes, low.dtype), 2 * MAX_AXIS_SIZE)
    return Lattice(tuple(low.tolist()), sizes, tuple(int(cell) + 1 for cell in last))


def group(
    cloud: Tensor, samples: Tensor | None, sizes: tuple[float, ...], lattice: Lattice | None
) -> Groups:
    """With no `lattice`, the grid holds every finite point."""
    columns = position_columns(cloud, len(sizes))
    lattice = lattice or _enclosing(columns, sizes)
    given, used = None, range(1)
    if samples is not None and len(samples):
        given = samples.numpy(force=True)
        used = range(given.min(), int(given.max()) + 1)
    order, starts, keys = cell_runs(columns, lattice, given, used.stop)
    offsets = np.append(starts, len(order))
    rows = run_values(np.arange(len(starts)), order, np.diff(offsets), len(cloud))
    coords = np.stack(key_digits(keys, (used.stop, *lattice.shape)), 1, dtype=np.int32)
    with np.errstate(over="ignore"):
        origin = np.array(lattice.origin, columns.dtype)

    def tensor(array: Array) -> Tensor:
        return torch.from_numpy(array).to(cloud.device)

    members = Segments(tensor(rows), tensor(order), tensor(offsets))
    return Groups(members, tensor(coords), tensor(origin), list(lattice.shape), used)
