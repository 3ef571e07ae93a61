"""Sites that Triton kernels find: given ones in a hash table, and reached ones in a bitmap."""

from functools import cached_property
from math import prod
from typing import Self

import torch
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import ceil_div
from voxtile.sparse.geometry import Grid, TapRule
from voxtile.sparse.rulebook import bitmap, following, hashing
from voxtile.sparse.rulebook.entering import enter
from voxtile.sparse.rulebook.header import COUNT, new_header
from voxtile.sparse.rulebook.sites import Inspection, Sites
from voxtile.sparse.rulebook.tiled import TiledTable


class DeviceSites(Sites):
    table_type = TiledTable
    is_sorted = False

    def __init__(self, coords: Tensor, grid: Grid, chip: Chip) -> None:
        super().__init__(coords, grid)
        self.chip = chip

    @cached_property
    def header(self) -> Tensor:
        return new_header(self.rows, self.grid, self.coords.new_empty(1, dtype=torch.int64))

    @cached_property
    def _lookup(self) -> tuple[Tensor, int, int, int]:
        """A bitmap and its layout, or a hash table and its slots, with no levels."""
        slots, size = hashing.sizes(self.rows, 4)
        table = self.coords.new_full((size,), -1, dtype=torch.int64)
        enter(self.coords, None, self.header, table, slots)
        return table, slots, 0, 0

    def _new_header(self, count: int, grid: Grid, lookup: Tensor, size: int, empty: int) -> Tensor:
        return new_header(count, grid, lookup, size, empty)

    def _copy_and_enter(self, coords: Tensor) -> None:
        """The header then holds what inspection found."""
        slots, size = hashing.sizes(self.rows, 4)
        table = coords.new_empty(size, dtype=torch.int64)
        self.header = self._new_header(self.rows, self.grid, table, size, -1)
        self._lookup = table, slots, 0, 0
        enter(coords.contiguous(), self.coords, self.header, table, slots)

    def _copy_and_inspect(self, coords: Tensor) -> Inspection:
        self._copy_and_enter(coords)
        _, first_outside, duplicates, ungrouped, *_ = self.header.tolist()
        return Inspection(first_outside, bool(duplicates), not ungrouped)

    def _layout(self, grid: Grid, most: int) -> bitmap.Layout:
        return bitmap.Layout.of(prod(grid), most)

    def _counted(self, header: Tensor, grid: Grid) -> Self:
        """A set with room for the sites that `header` counts."""
        coords = self.coords.new_empty(header.tolist()[COUNT.value], len(grid))
        return type(self)(coords, grid, self.chip)

    def _reach(self, rule: TapRule, grid: Grid, most: int) -> Self:
        layout = self._layout(grid, most)
        lookup = self.header.new_empty(layout.size)
        header = self._new_header(0, grid, lookup, layout.words, 0)
        plan = following.entering(rule, self.device)
        programs = plan.programs(self.rows)
        shared = self.coords, self.header, header, plan.rule, lookup, *layout
        for level in range(layout.levels):
            plan.variant.launch(programs, (*shared, level, None))
            bitmap.rank(lookup, layout, level, header)
        far = self._counted(header, grid)
        plan.variant.launch(programs, (*shared, 0, far.coords))
        far.header, far._lookup, far.is_sorted = header, (lookup, *layout), True
        return far

    def table(self, targets: Self, rule: TapRule, identity_tap: int | None = None) -> TiledTable:
        capacity, taps, lookup = targets.rows, len(rule.shifts), self._lookup
        neighbours = self.coords.new_empty(capacity, taps)
        masks = self.coords.new_empty(ceil_div(taps, 32), capacity)
        plan = following.finding(rule, self.device, lookup[-1] == 0, identity_tap)
        places = targets.coords, targets.header, self.header, plan.rule
        plan.variant.launch(
            plan.programs(capacity), (*places, *lookup, neighbours, masks, capacity)
        )
        table = self.table_type(
            neighbours, identity_tap, masks, rule.geometry, targets.header, self.chip
        )
        table.has_idle_taps = targets.is_sorted and taps >= 2 * rule.fan_out
        return table
