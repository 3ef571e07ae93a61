"""Sites found by binary search in their sorted keys, in PyTorch."""

from collections.abc import Iterator
from functools import cache, cached_property

import torch
from torch import Tensor

from voxtile.sparse.geometry import (
    MAX_CELLS,
    Grid,
    TapRule,
    coords_of_keys,
    key_strides,
    linear_keys,
)
from voxtile.sparse.rulebook.sites import Inspection, Sites, Table


def _follow(coords: Tensor, rule: TapRule, grid: Grid) -> Iterator[tuple[Tensor, int, Tensor]]:
    """For each tap: keys and a step that add up to where it leads, and the rows it leads from."""
    spatial = coords[:, 1:]
    divisor = coords.new_tensor(rule.divisor)
    bases = spatial // divisor * coords.new_tensor(rule.multiplier)
    keys = linear_keys(torch.cat([coords[:, :1], bases], dim=1), grid)
    remainders, in_batch = spatial % divisor, coords[:, 0] < grid[0]
    strides = key_strides(grid)[1:]

    @cache
    def lands(axis: int, phase: int, shift: int) -> Tensor:
        reached = bases[:, axis] + shift
        inside = (reached >= 0) & (reached < grid[1 + axis]) & in_batch
        return inside & (remainders[:, axis] == phase)

    for phases, shifts in zip(rule.phases, rule.shifts, strict=True):
        valid = lands(0, phases[0], shifts[0])
        for axis in range(1, len(shifts)):
            valid = valid & lands(axis, phases[axis], shifts[axis])
        step = sum(shift * stride for shift, stride in zip(shifts, strides, strict=True))
        yield keys, (step + 2**63) % 2**64 - 2**63, valid  # int64 sums wrap, so the step may too


class SortedSites(Sites):
    @cached_property
    def _lookup(self) -> tuple[Tensor, Tensor]:
        """The distinct keys in order and the lowest row of each, closed by a key beyond all."""
        keys, rows = torch.sort(linear_keys(self.coords, self.grid), stable=True)
        first = torch.diff(keys, prepend=keys.new_tensor([-1])) != 0
        return (
            torch.cat([keys[first], keys.new_tensor([MAX_CELLS])]),
            torch.cat([rows[first], rows.new_tensor([-1])]).int(),
        )

    def _copy_and_inspect(self, coords: Tensor) -> Inspection:
        outside = torch.nonzero(((coords < 0) | (coords >= coords.new_tensor(self.grid))).any(1))
        if len(outside):
            return Inspection(int(outside[0]), False, False)
        self.coords.copy_(coords)
        is_grouped = bool((coords[:, 0].diff() >= 0).all())
        return Inspection(len(coords), len(self._lookup[0]) - 1 < len(coords), is_grouped)

    def _reach(self, rule: TapRule, grid: Grid, most: int) -> "SortedSites":
        reached = [keys[valid] + step for keys, step, valid in _follow(self.coords, rule, grid)]
        return SortedSites(coords_of_keys(torch.unique(torch.cat(reached)), grid), grid)

    def table(self, targets: Sites, rule: TapRule, identity_tap: int | None = None) -> Table:
        known, rows = self._lookup
        by_tap = rows.new_empty(len(rule.shifts), len(targets.coords))
        mirrored = identity_tap is not None and not self.has_duplicates
        last_step = None
        place = found = rows  # replaced by the first tap's search
        for tap, (keys, step, valid) in enumerate(_follow(targets.coords, rule, self.grid)):
            if mirrored and tap == identity_tap:
                break
            wanted = keys + step
            if step - 1 == last_step:  # the next key lies at the same place or just after it
                place = (place + found).clamp_(max=len(known) - 1)
            elif step != last_step:
                place = torch.searchsorted(known, wanted, out_int32=True)
            last_step = step
            found = known.index_select(0, place) == wanted
            by_tap[tap] = torch.where(found & valid, rows.index_select(0, place), -1)
            if mirrored:  # the opposite tap joins the same pairs the other way
                paired = torch.nonzero(by_tap[tap] >= 0)[:, 0]
                sources = by_tap[tap].index_select(0, paired).long()
                by_tap[-1 - tap].fill_(-1).scatter_(0, sources, paired.int())
        if identity_tap is not None:
            by_tap[identity_tap] = torch.arange(len(targets.coords), device=rows.device)
        return Table(by_tap.T, identity_tap)
