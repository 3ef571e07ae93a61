"""Sites found by binary search in their sorted keys, in PyTorch."""

import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.runtime.searching import sorted_places, true_places
from voxtile.sparse.geometry import (
    MAX_CELLS,
    Grid,
    TapRule,
    key_digits,
    key_strides,
    linear_keys,
)
from voxtile.sparse.rulebook.sites import Inspection, Sites, Table

CPU_ENTRIES, DEVICE_ENTRIES = 2**19, 2**24  # of a table, that are worked on at once


def _bands(coords: Tensor, rule: TapRule) -> Iterator[slice]:
    size = max((CPU_ENTRIES if coords.is_cpu else DEVICE_ENTRIES) // len(rule.shifts), 1)
    return (slice(top, top + size) for top in range(0, len(coords), size))


@cache
def _by_axis(rule: TapRule) -> list[tuple[list[int], list[int]]]:
    """The phases and shifts along each axis. The taps are all their combinations."""
    kernel = rule.geometry.kernel
    along = [slice(0, k * step, step) for k, step in zip(kernel, key_strides(kernel), strict=True)]
    return [
        ([tap[axis] for tap in rule.phases[taps]], [tap[axis] for tap in rule.shifts[taps]])
        for axis, taps in enumerate(along)
    ]


def _follow(coords: Tensor, rule: TapRule, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Rows' keys and taps' steps, which add up to where a tap leads, and whether: [taps, rows]."""
    keys, *columns = coords.T.long().contiguous()
    steps, leads = keys.new_zeros(1), (keys < grid[0])[None]
    for column, size, divisor, multiplier, axis in zip(
        columns, grid[1:], rule.divisor, rule.multiplier, _by_axis(rule), strict=True
    ):
        phases, shifts = keys.new_tensor(axis)[:, :, None]
        base = column * multiplier if divisor == 1 else column // divisor
        lands = (base >= -shifts) & (base < size - shifts)
        if divisor > 1:
            lands &= column - base * divisor == phases
        keys = keys * size + base  # these may wrap around, but not their sums inside the grid
        steps = (steps * size + shifts).T.flatten()
        leads = (leads[:, None] & lands).flatten(0, 1)
    return keys, steps, leads


class _Origin(NamedTuple):
    """The pairs by which a set of sites was reached, which spare its tables a search."""

    near: "weakref.ref[SortedSites]"
    rule: TapRule
    taps: Tensor
    near_rows: Tensor
    far_rows: Tensor


class SortedSites(Sites):
    _origin: _Origin | None = None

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
        pairs = [self.coords.new_empty(3, 0, dtype=torch.int64)]
        for band in _bands(self.coords, rule):
            keys, steps, leads = _follow(self.coords[band], rule, grid)
            entries = true_places(leads)
            taps = entries // len(keys)
            rows = entries - taps * len(keys)
            reached = keys.index_select(0, rows) + steps.index_select(0, taps)
            pairs.append(torch.stack([taps, rows + band.start, reached]))
        taps, rows, reached = torch.cat(pairs, dim=1)
        keys, far_rows = torch.unique(reached, return_inverse=True)
        far = SortedSites(torch.stack(key_digits(keys, grid), dim=1).int(), grid)
        if not self.has_duplicates:
            far._origin = _Origin(weakref.ref(self), rule, taps.short(), rows.int(), far_rows.int())
        return far

    def _known_pairs(self, targets: Sites, rule: TapRule) -> tuple[Tensor, ...] | None:
        """Taps, rows of `targets` and own rows, if one set was reached from the other this way."""
        own, other = self._origin, targets._origin if isinstance(targets, SortedSites) else None
        if own and own.near() is targets and own.rule is rule:
            return own.taps, own.near_rows, own.far_rows
        if other and other.near() is self and other.rule is rule.reverse:
            return other.taps, other.far_rows, other.near_rows
        return None

    def _find(self, coords: Tensor, rule: TapRule, out: Tensor) -> None:
        """Fill [lines, taps along the last axis, rows] with the first lines of the table."""
        (known, rows), (lines, width, _) = self._lookup, out.shape
        keys, steps, leads = _follow(coords, rule, self.grid)
        starts, leads = keys + steps[::width, None][:lines], leads.unflatten(0, (-1, width))
        shifts, last = _by_axis(rule)[-1][1], None
        place = found = rows  # replaced by the first search
        for tap in sorted(range(width), key=shifts.__getitem__):
            wanted = (starts + (shifts[tap] - shifts[0])).view(-1)
            if shifts[tap] - 1 == last:  # the next key lies at the same place or just after it
                place = (place + found).clamp_(max=len(known) - 1)
            elif shifts[tap] != last:
                place = sorted_places(known, wanted)
            last, found = shifts[tap], known.index_select(0, place) == wanted
            # A product, since `where` branches on each element.
            is_paired = found.view(lines, -1) & leads[:lines, tap]
            out[:, tap] = (rows.index_select(0, place).view(lines, -1) + 1) * is_paired - 1

    def table(self, targets: Sites, rule: TapRule, identity_tap: int | None = None) -> Table:
        count, width = targets.rows, rule.geometry.kernel[-1]
        if pairs := self._known_pairs(targets, rule):
            taps, own, sources = pairs
            by_tap = self.coords.new_full((len(rule.shifts), count), -1)
            by_tap.view(-1).scatter_(0, taps.long() * count + own, sources)
            return Table(by_tap.T, identity_tap)
        lines = all_lines = len(rule.shifts) // width
        if identity_tap is not None and not self.has_duplicates:
            lines = lines // 2 + 1  # the opposite taps join the same pairs the other way
        room = self.coords.new_full((all_lines, width, 1 + count), -1)
        for band in _bands(targets.coords, rule):
            self._find(targets.coords[band], rule, room[:lines, :, 1:][..., band])
        room, numbers = room.flatten(0, 1), torch.arange(count, device=self.device).int()
        for tap in range((all_lines - lines) * width):
            room[-1 - tap].scatter_(0, room[tap, 1:].long() + 1, numbers)  # column 0 is a drain
        if identity_tap is not None:
            room[identity_tap, 1:] = numbers
        return Table(room[:, 1:].T, identity_tap)
