"""Where voxels lie in space: checks of point clouds, voxel sizes and bounds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from voxtile.sparse.geometry import MAX_AXES, MAX_AXIS_SIZE, MAX_CELLS, MAX_SITES
from voxtile.sparse.tensor import check_matrix

Lengths = float | Sequence[float] | Tensor
Bounds = tuple[Lengths, Lengths]
Clouds = Tensor | Sequence[Tensor]
LEAST_SIZE = 2.0**-149  # the smallest float32


class Lattice(NamedTuple):
    origin: tuple[float, ...]
    sizes: tuple[float, ...]
    shape: tuple[int, ...]

    @staticmethod
    def within(bounds: Bounds, sizes: tuple[float, ...]) -> "Lattice":
        if len(bounds) != 2:
            raise ValueError(f"bounds must be a pair (low, high), got {bounds!r}")
        low, high = (_lengths("each corner of bounds", corner, len(sizes)) for corner in bounds)
        cells = [(end - start) / size for start, end, size in zip(low, high, sizes, strict=True)]
        if min(cells) <= 0:
            raise ValueError(f"bounds must have low < high on every axis, got {bounds!r}")
        # The margin keeps an extent that is a whole number of voxels from gaining a cell.
        shape = tuple(max(math.ceil(min(n, 2 * MAX_AXIS_SIZE) - 1e-6), 1) for n in cells)
        return Lattice(low, sizes, shape)


def checked_clouds(name: str, clouds: Clouds) -> Sequence[Tensor]:
    parts = clouds if isinstance(clouds, Sequence) else [clouds]
    for part in parts:
        check_matrix(name, part)
        if not part.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {part.dtype}")
    if len({(part.shape[1], part.dtype, part.device) for part in parts}) != 1:
        raise ValueError(f"{name} needs one cloud or more, alike in columns, dtype and device")
    rows = sum(part.shape[0] for part in parts)
    if rows > MAX_SITES:
        raise ValueError(f"{name} has {rows} rows, and the limit is 2**29")
    return parts


def voxel_sizes(voxel_size: Lengths, columns: int) -> tuple[float, ...]:
    given = _numbers(voxel_size)
    axes = len(given) if isinstance(given, list) else min(columns, 3)
    if not 1 <= axes <= min(columns, MAX_AXES):
        raise ValueError(
            f"voxel_size gives {axes} axes, but points has {columns} columns "
            f"and a grid has 1 to {MAX_AXES} axes"
        )
    sizes = _lengths("voxel_size", voxel_size, axes)
    if min(sizes) < LEAST_SIZE:
        raise ValueError(f"voxel_size must be positive, got {voxel_size!r}")
    return sizes


def check_extents(shape: Sequence[int], batch_size: int, sizes: tuple[float, ...]) -> None:
    if max(shape) > MAX_AXIS_SIZE or batch_size * math.prod(shape) > MAX_CELLS:
        raise ValueError(
            f"voxel_size {list(sizes)} is too small for this extent: the grid would pass "
            "2**30 cells on an axis or 2**63 in all. Use larger voxels, or narrower bounds"
        )


def _numbers(value: Lengths) -> float | list[float]:
    if isinstance(value, Tensor):
        value = value.tolist()
    elif isinstance(value, Sequence):
        value = [item.tolist() if isinstance(item, Tensor) else item for item in value]
    numbers: float | list[float] = np.asarray(value, np.float64).tolist()
    return numbers


def _lengths(name: str, value: Lengths, axes: int) -> tuple[float, ...]:
    given = _numbers(value)
    lengths = given if isinstance(given, list) else [given] * axes
    if len(lengths) != axes or not all(type(n) is float and math.isfinite(n) for n in lengths):
        raise ValueError(f"{name} needs one finite number or {axes}, one for each axis: {value!r}")
    return tuple(lengths)
