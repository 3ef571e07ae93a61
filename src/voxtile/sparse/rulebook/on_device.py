"""Sites that Triton kernels find: given ones in a hash table, and reached ones in a bitmap."""

from functools import cached_property
from math import prod

import torch
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import ceil_div
from voxtile.sparse.geometry import Grid, TapRule
from voxtile.sparse.rulebook import bitmap, following, hashing
from voxtile.sparse.rulebook.entering import enter
from voxtile.sparse.rulebook.header import COUNT, DUPLICATES, FIRST_OUTSIDE, UNGROUPED, new_header
from voxtile.sparse.rulebook.sites import Inspection, Sites
from voxtile.sparse.rulebook.tiled import TiledTable


class DeviceSites(Sites):
    def __init__(self, coords: Tensor, grid: Grid, chip: Chip) -> None:
        super().__init__(coords, grid)
        self.chip = chip

    @cached_property
    def header(self) -> Tensor:
        return new_header(len(self.coords), self.grid, self.coords.new_empty(1, dtype=torch.int64))

    @cached_property
    def _lookup(self) -> tuple[Tensor, int, int, int]:
        """A bitmap and its layout, or a hash table and its slots, with no levels."""
        slots, size = hashing.sizes(len(self.coords), 4)
        table = self.coords.new_full((size,), -1, dtype=torch.int64)
        enter(self.coords, None, self.header, table, slots)
        return table, slots, 0, 0

    def _copy_and_inspect(self, coords: Tensor) -> Inspection:
        rows = coords.shape[0]
        slots, size = hashing.sizes(rows, 4)
        table = coords.new_empty(size, dtype=torch.int64)
        self.header, self._lookup = (
            new_header(rows, self.grid, table, size, -1),
            (table, slots, 0, 0),
        )
        enter(coords.contiguous(), self.coords, self.header, table, slots)
        report = self.header.tolist()
        return Inspection(report[FIRST_OUTSIDE], bool(report[DUPLICATES]), not report[UNGROUPED])

    def _reach(self, rule: TapRule, grid: Grid, most: int) -> "DeviceSites":
        layout = bitmap.Layout.of(prod(grid), most)
        lookup = self.header.new_empty(layout.size)
        header = new_header(0, grid, lookup, layout.words, 0)
        constants = following.constants(rule, False)
        programs = following.programs(self.coords.shape[0], constants)
        fields = following.rule_on_device(rule, lookup.device)
        shared = self.coords, self.header, header, fields, lookup, *layout
        for level in range(layout.levels):
            following.enter_reached(programs, *shared, level, None, **constants)
            bitmap.rank(lookup, layout, level, header)
        coords = self.coords.new_empty(header.tolist()[COUNT], len(grid))
        following.enter_reached(programs, *shared, 0, coords, **constants)
        far = DeviceSites(coords, grid, self.chip)
        far.header, far._lookup = header, (lookup, *layout)
        return far

    def table(
        self, targets: "DeviceSites", rule: TapRule, identity_tap: int | None = None
    ) -> TiledTable:
        capacity, taps, lookup = targets.coords.shape[0], len(rule.shifts), self._lookup
        neighbours = self.coords.new_empty(capacity, taps)
        masks = self.coords.new_empty(ceil_div(taps, 32), capacity)
        hashed = lookup[-1] == 0
        constants = following.constants(rule, hashed)
        following.find_neighbours(
            following.programs(capacity, constants),
            *(targets.coords, targets.header, self.header),
            *(following.rule_on_device(rule, masks.device), *lookup, neighbours, masks, capacity),
            HASHED=hashed,
            IDENTITY_TAP=-1 if identity_tap is None else identity_tap,
            **constants,
        )
        return TiledTable(neighbours, identity_tap, masks, rule.geometry, targets.header, self.chip)
