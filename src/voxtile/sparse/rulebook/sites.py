"""Sets of sites and the neighbour tables between them, whichever path builds them."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.searching import true_places
from voxtile.sparse.geometry import MAX_SITES, Geometry, Grid, TapRule, linear_keys, tap_rule
from voxtile.sparse.rulebook.bands import Band
from voxtile.sparse.segments import Reduction, Segments


class OutsideGrid(ValueError):
    """A site lies outside its grid."""


class Inspection(NamedTuple):
    first_outside: int  # a row, or else the row count
    has_duplicates: bool
    is_grouped: bool


class Table:
    """For each target row and tap, the source row or -1.

    `identity_tap`, if there is one, leads from every row to that same row.
    """

    chip: Chip | None = None  # set where kernels built the table, and can use it
    is_shared = False  # by many layers, as a submanifold table is. Others serve one or two
    symmetric = False  # whenever tap t leads from a to b, the opposite tap leads from b to a

    def __init__(self, neighbours: Tensor, identity_tap: int | None) -> None:
        self.neighbours = neighbours
        self.identity_tap = identity_tap

    def has_kernels(self, dtype: torch.dtype) -> bool:
        return self.chip is not None and dtype != torch.float64

    def with_neighbours(self, neighbours: Tensor) -> "Table":
        """A table to gather by, over the same target rows, with much the same taps occupied."""
        return Table(neighbours, None)

    @cached_property
    def counts(self) -> Tensor:
        """Each target row's number of sources: [targets, 1]."""
        return (self.neighbours >= 0).sum(1, keepdim=True, dtype=torch.int32)

    @cached_property
    def pair_count(self) -> int:
        return int(torch.count_nonzero(self.neighbours >= 0))

    @cached_property
    def windows(self) -> Tensor:
        """`neighbours`, contiguous and counted from 1, for the portable products."""
        return torch.add(self.neighbours, 1, out=self.neighbours.new_empty(self.neighbours.shape))

    @cached_property
    def by_tap(self) -> Tensor:
        """[taps, targets], with each tap's entries side by side."""
        by_tap = self.neighbours.T
        return by_tap if by_tap.stride(1) == 1 else by_tap.contiguous()

    @cached_property
    def pairs_by_tap(self) -> list[tuple[Tensor, Tensor]]:
        """Each tap's source rows and target rows, likewise."""
        pairs = []
        for sources in self.neighbours.unbind(1):
            targets = true_places(sources >= 0)
            pairs.append((sources.index_select(0, targets), targets))
        return pairs

    @cached_property
    def _bands(self) -> dict[int, list[Band]]:
        return {}

    def bands(self, size: int) -> list[Band]:
        """Of `size` target rows each, likewise."""
        if size not in self._bands:
            self._bands[size] = [Band.of(band) for band in self.neighbours.split(size)]
        return self._bands[size]


class Sites(ABC):
    """Coordinates that nobody edits, and a way to find the lowest row at a site."""

    orders_streams = False  # so that its lookups and tables may serve several

    def __init__(self, coords: Tensor, grid: Grid) -> None:
        self.coords = coords  # int32, contiguous, [rows, 1 + axes]
        self.rows, self.device, self.grid = coords.shape[0], coords.device, grid
        self.has_duplicates = False
        self.is_grouped = True  # the rows come sample by sample

    @abstractmethod
    def _copy_and_inspect(self, coords: Tensor) -> Inspection:
        """Take a user's coordinates as our own."""

    @abstractmethod
    def _reach(self, rule: TapRule, grid: Grid, most: int) -> Self:
        """The sorted sites of `grid` that `rule` leads to, of which there are at most `most`."""

    @abstractmethod
    def table(self, targets: Self, rule: TapRule, identity_tap: int | None = None) -> Table:
        """The rows of this set that `rule` leads to from each row of `targets`."""

    def adopt(self, coords: Tensor) -> None:
        """Fill this set from a user's coordinates, with one host read."""
        row, self.has_duplicates, self.is_grouped = self._copy_and_inspect(coords)
        if row < self.rows:
            raise OutsideGrid(
                f"coords row {row} is {tuple(coords[row].tolist())}, outside the grid of "
                f"batch_size {self.grid[0]} and shape {self.grid[1:]}"
            )

    def reach(self, rule: TapRule, grid: Grid) -> Self:
        most = min(self.rows * rule.fan_out, math.prod(grid))
        if most > MAX_SITES:
            raise ValueError(
                f"kernel_size {rule.geometry.kernel} could turn {self.rows} sites "
                f"into {most}, and the limit is 2**29"
            )
        return self._reach(rule, grid, most)

    @cached_property
    def duplicates(self) -> Segments:
        """Rows grouped under the lowest row at their site."""
        same_site = tap_rule(Geometry.centred(len(self.grid) - 1, 1, 1), True)
        return Segments.of(self.table(self, same_site).neighbours[:, 0], self.rows)

    @cached_property
    def samples(self) -> Segments:
        """Rows grouped by sample."""
        return Segments.of(self.coords[:, 0], self.grid[0], self.is_grouped)

    def first_where_unused(self, values: Tensor) -> Tensor:
        """With the first row in place of each that a buffer has beyond its sites."""
        return values

    def dense(self, values: Tensor) -> Tensor:
        """[B, C, *shape], zero away from the sites."""
        return self._scattered(self.coords, self.merge(values))

    def _scattered(self, coords: Tensor, values: Tensor) -> Tensor:
        (batch_size, *shape), channels = self.grid, values.shape[1]
        dense = values.new_zeros(batch_size, channels, math.prod(shape))
        place = coords[:, 0].long(), linear_keys(coords[:, 1:], self.grid[1:])
        dense.transpose(1, 2).index_put_(place, values, self.has_duplicates)
        return dense.view(batch_size, channels, *shape)

    def merge(self, values: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Each site's rows reduced into its lowest row, and zero in its other rows."""
        return self.duplicates.reduce(values, reduction) if self.has_duplicates else values
