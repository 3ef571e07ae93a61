"""Points sorted by cell in NumPy, whose sort and indexing are several times faster than PyTorch's.

Fresh memory is half of the cost, so arrays are narrow, reused, and freed step by step.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.runtime.searching import run_starts
from voxtile.sparse.lattice import Lattice

Array = NDArray[Any]


def position_columns(cloud: Tensor, axes: int) -> Array:
    """[axes, points], in float32 or wider."""
    return cloud[:, :axes].to("cpu", widened(cloud.dtype)).numpy(force=True).T


def _keys(columns: Array, lattice: Lattice, samples: Array | None) -> tuple[Array, Array]:
    """The keys of the cells of the points inside the grid, and those points."""
    count, real = columns.shape[1], columns.dtype.type
    keys = np.zeros(count, np.int64) if samples is None else samples.astype(np.int64)
    inside = np.ones(count, bool)
    quotients, cells = np.empty(count, real), np.empty(count, np.int32)
    with np.errstate(invalid="ignore", over="ignore"):
        for column, low, size, extent in zip(columns, *lattice, strict=True):
            np.subtract(column, real(low), out=quotients)
            quotients /= real(size)
            np.copyto(cells, quotients, "unsafe")
            inside &= (quotients >= 0) & (quotients < 2.0**31) & (cells < extent)
            keys *= extent
            keys += cells
    points = np.flatnonzero(inside)
    return keys.take(points), points


def stably_sorted(keys: Array, key_limit: int, values: Array, limit: int) -> tuple[Array, Array]:
    """int64 keys and their ascending values, by key. Both may be overwritten."""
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


def cell_runs(
    columns: Array, lattice: Lattice, samples: Array | None = None, batch_size: int = 1
) -> tuple[Array, Array, Array]:
    """The points inside the grid in runs of one cell, each run's start, and its key."""
    keys, points = _keys(columns, lattice, samples)
    cells = batch_size * math.prod(lattice.shape)
    keys, points = stably_sorted(keys, cells, points, columns.shape[1])
    starts = run_starts(keys)
    return points, starts, keys.take(starts)


def run_values(values: Array, points: Array, lengths: Array, count: int) -> Array:
    """For each of `count` points, the value of its run, or -1: int64."""
    spread = np.full(count, -1)
    spread[points] = np.repeat(values, lengths)
    return spread
