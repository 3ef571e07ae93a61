"""Sites in buffers of a fixed capacity, which are found with no host read."""

from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from voxtile.capturing import cuda
from voxtile.runtime.device import Chip
from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import Grid, TapRule
from voxtile.sparse.rulebook import bitmap
from voxtile.sparse.rulebook.header import COUNT, GRID
from voxtile.sparse.rulebook.on_device import DeviceSites
from voxtile.sparse.rulebook.tiled import TiledTable, Tiles
from voxtile.sparse.segments import Segments


class Room(NamedTuple):
    """What a graph has for one set of sites."""

    rows: int
    cells: int


@Kernel
def empty_if_overflowed(header: tl.tensor, capacity: tl.int32) -> None:
    """Leave a grid of no samples. Later kernels then find nothing, and touch no missing row."""
    if tl.load(header + COUNT) > capacity:
        tl.store(header + COUNT, 0)
        tl.store(header + GRID, 0)


class _BranchedTable(TiledTable):
    is_fixed = True
    branch: cuda.Branch

    @cached_property
    def tiles(self) -> Tiles:
        with self.branch.working():
            return super().tiles

    @cached_property
    def plain_tiles(self) -> Tiles:
        with self.branch.working():
            return super().plain_tiles


class BoundedSites(DeviceSites):
    """`rows` is the capacity, and `grid` the example's. The true ones are in the header.

    `pending` holds the header and the room of each set that is still to be found, in order.
    """

    table_type = _BranchedTable
    orders_streams = True
    pending: list[tuple[Tensor, Room]]
    branch: cuda.Branch

    @classmethod
    def given(cls, coords: Tensor, grid: Grid, chip: Chip, pending: list[Any]) -> Self:
        """Takes the sites to be distinct and in the grid. The header will tell if they were not."""
        sites = cls(torch.empty_like(coords), grid, chip)
        sites.pending, sites.branch = pending, cuda.Branch()
        with sites.branch.working():
            sites._copy_and_enter(coords)
        del pending[0]
        return sites

    def _new_header(self, count: int, grid: Grid, lookup: Tensor, size: int, empty: int) -> Tensor:
        lookup[:size].fill_(empty)
        return self.pending[0][0]

    def _layout(self, grid: Grid, most: int) -> bitmap.Layout:
        return bitmap.Layout.of(self.pending[0][1].cells, most)

    def _counted(self, header: Tensor, grid: Grid) -> Self:
        _, room = self.pending.pop(0)
        empty_if_overflowed(1, header, room.rows, num_warps=1)
        return type(self)(self.coords.new_empty(room.rows, len(grid)), grid, self.chip)

    def reach(self, rule: TapRule, grid: Grid) -> Self:
        branch = cuda.Branch(self.branch)
        with branch.working():
            far = self._reach(rule, grid, min(self.rows * rule.fan_out, self.pending[0][1].cells))
        far.pending, far.branch = self.pending, branch
        return far

    def table(self, targets: Self, rule: TapRule, identity_tap: int | None = None) -> TiledTable:
        branch = cuda.Branch(self.branch, targets.branch)
        with branch.working():
            table: Any = super().table(targets, rule, identity_tap)
        table.branch = branch
        return table  # type: ignore[no-any-return]

    @cached_property
    def _is_used(self) -> Tensor:
        return torch.arange(self.rows, device=self.device) < self.header[COUNT.value]

    def first_where_unused(self, values: Tensor) -> Tensor:
        first = values[0] * self._is_used[0]  # zero, where no row is used
        return values.where(self._is_used.view(-1, *[1] * (values.dim() - 1)), first)

    def dense(self, values: Tensor) -> Tensor:
        """Unused rows write the first row again."""
        return self._scattered(*map(self.first_where_unused, (self.coords, values)))

    @cached_property
    def samples(self) -> Segments:
        return Segments.of(self.coords[:, 0].where(self._is_used, self.grid[0]), self.grid[0])
