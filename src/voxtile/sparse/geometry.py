"""Grids and kernels: output sizes, tap order, linear keys, and which site a tap reaches."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from voxtile.arguments import PerAxis, integers, per_axis
from voxtile.runtime.compiling import remembered

Grid = tuple[int, ...]  # the batch size, then the size of each axis

MAX_AXES = 4
MAX_TAPS = 4096
MAX_SITES = 2**29
# These two keep every coordinate that a tap can reach within int32.
MAX_AXIS_SIZE = 2**30
MAX_STEP = 2**16
MAX_CELLS = 2**63 - 1


def checked_grid(batch_size: int, shape: Sequence[int]) -> Grid:
    """The grid, once it is known that every cell of it has an int64 key."""
    return within_limits(integers("batch_size", [batch_size]) + integers("shape", shape))


@remembered
def within_limits(grid: Grid) -> Grid:
    if not 1 <= len(grid) - 1 <= MAX_AXES:
        raise ValueError(f"shape needs 1 to {MAX_AXES} axes, got {grid[1:]}")
    if min(grid) < 0 or max(grid) > MAX_AXIS_SIZE:
        raise ValueError(
            f"batch_size and each axis of shape must lie in 0..2**30, got {grid[0]} and {grid[1:]}"
        )
    if math.prod(grid) > MAX_CELLS:
        raise ValueError(f"batch_size {grid[0]} with shape {grid[1:]} makes 2**63 cells or more")
    return grid


def key_strides(grid: Grid) -> list[int]:
    return [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]


def linear_keys(coords: Tensor, grid: Grid) -> Tensor:
    """Each row's place in the grid, counted with the last axis fastest."""
    keys = coords[:, 0].long()
    for axis in range(1, coords.shape[1]):
        keys = keys * grid[axis] + coords[:, axis]
    return keys


def key_digits[Keys: (Tensor, NDArray[Any])](keys: Keys, grid: Grid) -> list[Keys]:
    """The keys' coordinates along each axis."""
    digits: list[Keys] = []
    for size in reversed(grid[1:]):
        outer = keys // max(size, 1)
        digits.append(keys - outer * size)
        keys = outer
    return [keys, *reversed(digits)]


class Geometry(NamedTuple):
    """Site `fine` meets site `coarse` through tap j when, on every axis,
    fine = coarse * stride - padding + j * dilation.

    A convolution goes from fine to coarse sites, and its transpose comes back.
    """

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(
        ndim: int, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis
    ) -> "Geometry":
        return _checked_geometry(
            per_axis("kernel_size", kernel_size, ndim),
            per_axis("stride", stride, ndim),
            per_axis("padding", padding, ndim),
            per_axis("dilation", dilation, ndim),
        )

    @staticmethod
    def centred(ndim: int, kernel_size: PerAxis, dilation: PerAxis) -> "Geometry":
        """The geometry of a submanifold convolution."""
        if type(kernel_size) in (int, tuple) and type(dilation) in (int, tuple):
            return _remembered_centred(ndim, kernel_size, dilation)
        return _centred(ndim, kernel_size, dilation)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def tap_indices(self) -> list[tuple[int, ...]]:
        """Each tap's index on every axis, with the last axis fastest."""
        return list(itertools.product(*map(range, self.kernel)))

    def from_shifted(self, shift: int, to_fine: bool) -> "Geometry":
        """Leads to the same places from inputs whose coordinates are all `shift` larger."""
        axes = zip(self.stride, self.padding, strict=True)
        return self._replace(padding=tuple(p + shift * (s if to_fine else -1) for s, p in axes))

    def far_grid(self, grid: Grid, extra: tuple[int, ...] | None = None) -> Grid:
        """The grid of a convolution or, with its `extra` cells, that of a transposed one."""
        return _remembered_far_grid(self, grid, extra)


def far_grid(geometry: Geometry, grid: Grid, extra: Sequence[int] | None) -> Grid:
    """As the method, for sizes that may be symbolic."""
    axes = zip(grid[1:], extra or grid[1:], *geometry, strict=True)
    if extra is None:
        sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, _, k, s, p, d in axes]
    else:
        sizes = [(n - 1) * s - 2 * p + d * (k - 1) + 1 + e for n, e, k, s, p, d in axes]
    # PyTorch 2.11's compiler refuses `sym_max` of constants. It follows `max`, and sees only ints.
    return grid[0], *((max if isinstance(n, int) else torch.sym_max)(n, 0) for n in sizes)


_remembered_far_grid = remembered(far_grid)


@remembered
def _checked_geometry(*values: tuple[int, ...]) -> Geometry:
    geometry = Geometry(*values)
    for name, axes in zip(("kernel_size", "stride", "padding", "dilation"), values, strict=True):
        least = 0 if name == "padding" else 1
        if min(axes) < least or max(axes) > MAX_STEP:
            raise ValueError(f"{name} must lie in {least}..{MAX_STEP}, got {axes}")
    if geometry.taps > MAX_TAPS:
        raise ValueError(f"kernel_size {geometry.kernel} has more than {MAX_TAPS} taps")
    return geometry


def _centred(ndim: int, kernel_size: PerAxis, dilations: PerAxis) -> Geometry:
    kernel, stride, _, dilation = Geometry.of(ndim, kernel_size, 1, 0, dilations)
    if any(k % 2 == 0 for k in kernel):
        raise ValueError(f"a submanifold convolution needs an odd kernel_size, got {kernel}")
    padding = tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True))
    return Geometry(kernel, stride, padding, dilation)


_remembered_centred = remembered(_centred)


@dataclass(frozen=True, eq=False)  # there is one of each, so caches need not hash its taps
class TapRule:
    """Where each tap leads from a site, in one form for both directions of a geometry.

    On every axis, tap t leads from c to (c // divisor) * multiplier + shifts[t],
    provided that c % divisor == phases[t].
    """

    geometry: Geometry
    to_fine: bool
    divisor: tuple[int, ...]
    multiplier: tuple[int, ...]
    phases: tuple[tuple[int, ...], ...]
    shifts: tuple[tuple[int, ...], ...]
    fan_out: int  # the most taps that lead anywhere from one site

    @property
    def reverse(self) -> "TapRule":
        """Each of its taps leads back."""
        return tap_rule(self.geometry, not self.to_fine)


@cache
def tap_rule(geometry: Geometry, to_fine: bool, /) -> TapRule:
    _, stride, padding, dilation = geometry
    offsets = tuple(
        tuple(j * d - p for j, d, p in zip(tap, dilation, padding, strict=True))
        for tap in geometry.tap_indices()
    )
    ones = (1,) * len(stride)
    divisor, multiplier = (ones, stride) if to_fine else (stride, ones)
    phases = tuple(tuple(o % s for o, s in zip(tap, divisor, strict=True)) for tap in offsets)
    if not to_fine:
        offsets = tuple(
            tuple(-(o // s) for o, s in zip(tap, stride, strict=True)) for tap in offsets
        )
    fan_out = max(Counter(phases).values())
    return TapRule(geometry, to_fine, divisor, multiplier, phases, offsets, fan_out)
