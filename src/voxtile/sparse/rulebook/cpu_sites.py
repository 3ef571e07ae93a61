"""Sites that compiled loops find in a hash table."""

from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from voxtile.runtime.cpu_launch import SEARCH, CpuKernel, Ints, Longs, own_job
from voxtile.runtime.searching import run_starts
from voxtile.sparse.geometry import MAX_AXIS_SIZE, Grid, TapRule, key_digits
from voxtile.sparse.rulebook import cpu_following as following
from voxtile.sparse.rulebook.cpu_hashing import new_slots, slot_of
from voxtile.sparse.rulebook.sites import Inspection, Sites, Table


class _Job(NamedTuple):
    coords: Ints
    rows: int
    width: int
    grid: Ints
    keys: Longs
    slots: Ints
    size: int
    inspection: Longs


@CpuKernel
def enter_sites(block: Longs) -> None:
    """For one thread, so that a site's slot goes to its lowest row."""
    job = own_job(block, _Job)
    has_duplicates, is_grouped, last_sample = False, True, 0
    for row in range(job.rows):
        key = 0
        for axis in range(job.width):
            place = job.coords[row * job.width + axis]
            if not 0 <= place < job.grid[axis]:
                job.inspection[0] = row
                return
            key = key * job.grid[axis] + place
        job.keys[row] = key
        is_grouped &= job.coords[row * job.width] >= last_sample
        last_sample = job.coords[row * job.width]
        slot = slot_of(key, job.keys, job.slots, job.size)
        if job.slots[slot] < 0:
            job.slots[slot] = row
        else:
            has_duplicates = True
    job.inspection[0], job.inspection[1], job.inspection[2] = job.rows, has_duplicates, is_grouped


class HashedSites(Sites):
    @cached_property
    def _sizes(self) -> Tensor:
        return self.coords.new_tensor(self.grid)

    @cached_property
    def _lookup(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's key, the slots, and what entering them found."""
        keys = self.coords.new_empty(max(self.rows, 1), dtype=torch.int64)
        slots, found = new_slots(self.rows), keys.new_empty(len(Inspection._fields))
        sites = self.coords, self.rows, len(self.grid), self._sizes
        enter_sites.launch(_Job(*sites, keys, slots, len(slots), found))
        return keys, slots, found

    def _copy_and_inspect(self, coords: Tensor) -> Inspection:
        self.coords.copy_(coords.clamp(-1, MAX_AXIS_SIZE) if coords.itemsize > 4 else coords)
        first_outside, has_duplicates, is_grouped = self._lookup[2].tolist()
        return Inspection(first_outside, bool(has_duplicates), bool(is_grouped))

    def _reach(self, rule: TapRule, grid: Grid, most: int) -> Self:
        listed = self.coords.new_empty(1 + self.rows * rule.fan_out, dtype=torch.int64)
        sizes = self.coords.new_tensor(grid)
        job = following.job(self.coords, rule, sizes, len(rule.shifts), listed)
        following.list_reached.launch(job)
        keys = listed.numpy()[1 : 1 + int(listed[0])]
        keys.sort()
        digits = key_digits(keys.take(run_starts(keys)), grid)
        return type(self)(torch.from_numpy(np.stack(digits, 1, dtype=np.int32)), grid)

    def _find(self, coords: Tensor, rule: TapRule, taps: int, **out: Any) -> None:
        keys, slots, _ = self._lookup
        job = following.job(
            coords, rule, self._sizes, taps, keys, slots=slots, size=len(slots), **out
        )
        following.find_pairs.launch(job, len(coords) * rule.fan_out * SEARCH)

    def table(self, targets: Sites, rule: TapRule, identity_tap: int | None = None) -> Table:
        count, taps = targets.rows, len(rule.shifts)
        by_tap, reverse = self.coords.new_full((taps, count), -1), rule.reverse
        is_one_to_one = not (self.has_duplicates or targets.has_duplicates)
        is_shorter_back = self.rows * reverse.fan_out < count * rule.fan_out
        if is_one_to_one and identity_tap is not None:  # opposite taps join the same pairs
            last = by_tap[-1]
            self._find(self.coords, rule, identity_tap, forward=by_tap, back=last, back_step=-count)
        elif is_one_to_one and is_shorter_back and isinstance(targets, HashedSites):
            targets._find(self.coords, reverse, taps, back=by_tap, back_step=count)
        else:
            self._find(targets.coords, rule, taps, forward=by_tap)
        if identity_tap is not None:
            torch.arange(count, out=by_tap[identity_tap])
        return Table(by_tap.T, identity_tap)
