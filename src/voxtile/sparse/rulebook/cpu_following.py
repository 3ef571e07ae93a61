"""Compiled loops that follow a rule's taps, from as many rows at a time as a word has bits."""

from functools import cache
from typing import Any, NamedTuple

import torch
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from voxtile.runtime.cpu_launch import (
    CpuKernel,
    Ints,
    Longs,
    Scratch,
    Words,
    after,
    helper,
    is_given,
    next_task,
    own_job,
)
from voxtile.sparse.geometry import TapRule
from voxtile.sparse.rulebook.cpu_hashing import slot_of

WORD = 64
TASK = 16 * WORD  # rows
KERNEL, DIVISOR, MULTIPLIER, PHASES_AND_SHIFTS = range(4)


class Job(NamedTuple):
    coords: Ints
    rows: int
    width: int  # of `coords`, `grid` and `rule`
    grid: Ints  # that the taps lead into
    rule: Longs
    taps: int  # so many of the rule's first are followed
    leads: Longs  # for each tap, a bit for each row from which it leads into the grid
    starts: Words  # a row's start plus a tap's step is the key there. Either may wrap around
    steps: Words
    bases: Longs
    phases: Longs
    found: Longs
    keys: Longs  # that are searched, or else listed
    slots: Ints = None
    size: int = 0
    forward: Ints = None  # [taps, rows]
    back: Ints = None  # the same pairs, by the rows that were found
    back_step: int = 0


@cache
def _packed(rule: TapRule) -> Tensor:
    """The sample counts as a first axis, along which no tap moves."""
    ones = [(1, *each) for each in (rule.geometry.kernel, rule.divisor, rule.multiplier)]
    zeros = [(0, *each) for tap in zip(rule.phases, rule.shifts, strict=True) for each in tap]
    return torch.tensor(ones + zeros, device="cpu")


def job(coords: Tensor, rule: TapRule, grid: Tensor, taps: int, keys: Tensor, **rest: Any) -> Job:
    by_row, by_tap = Scratch(WORD, 8), Scratch(len(rule.shifts), 8)
    (rows, width), scratch = coords.shape, (by_tap, by_row, by_tap, by_row, by_row, by_row)
    return Job(coords, rows, width, grid, _packed(rule), taps, *scratch, keys, **rest)


@helper
def _follow(job: Job, top: int) -> None:
    """Fill `leads`, `starts` and `steps`. Each axis multiplies the taps by its kernel size."""
    height, width = min(WORD, job.rows - top), job.width
    for row in range(height):
        job.starts[row] = 0
    job.leads[0], job.steps[0], taps, stride = -1, 0, 1, uint64(1)
    for axis in range(width - 1, -1, -1):
        rule, size = after(job.rule, axis), uint64(job.grid[axis])
        divisor, multiplier = rule[DIVISOR * width], rule[MULTIPLIER * width]
        for row in range(height):
            base, phase = int64(job.coords[(top + row) * width + axis]), 0
            if divisor > 1:
                base, phase = base // divisor, base % divisor
            job.bases[row], job.phases[row] = base * multiplier, phase
            job.starts[row] += uint64(base * multiplier) * stride
        for tap in range((rule[KERNEL * width] - 1) * taps, -1, -taps):
            at = (PHASES_AND_SHIFTS + 2 * tap) * width
            phase, shift, lands = rule[at], rule[at + width], 0
            for row in range(height):
                is_inside = uint64(job.bases[row] + shift) < size
                lands |= int64(is_inside & (job.phases[row] == phase)) << row
            for inner in range(taps):
                job.leads[tap + inner] = job.leads[inner] & lands
                job.steps[tap + inner] = job.steps[inner] + uint64(shift) * stride
        taps, stride = taps * rule[KERNEL * width], stride * size


@CpuKernel
def list_reached(block: Longs) -> None:
    """For one thread. `keys` gets their number, and then the keys."""
    job, count = own_job(block, Job), 0
    for top in range(0, job.rows, WORD):
        _follow(job, top)
        for tap in range(job.taps):
            leads = job.leads[tap]
            while leads:
                count += 1
                job.keys[count] = job.starts[trailing_zeros(leads)] + job.steps[tap]
                leads &= leads - 1
    job.keys[0] = count


@helper
def _find_tap(job: Job, top: int, tap: int) -> None:
    leads, paired = job.leads[tap], 0
    while leads:
        row, leads = trailing_zeros(leads), leads & leads - 1
        key = int64(job.starts[row] + job.steps[tap])
        job.found[row] = job.slots[slot_of(key, job.keys, job.slots, job.size)]
        paired |= int64(job.found[row] >= 0) << row
    while paired:
        row, paired = trailing_zeros(paired), paired & paired - 1
        if is_given(job.forward):
            job.forward[tap * job.rows + top + row] = job.found[row]
        if is_given(job.back):
            job.back[tap * job.back_step + job.found[row]] = top + row


@CpuKernel
def find_pairs(block: Longs) -> None:
    """It writes only the entries that have a pair."""
    job = own_job(block, Job)
    while True:
        first = next_task(block) * TASK
        if first >= job.rows:
            return
        for top in range(first, min(first + TASK, job.rows), WORD):
            _follow(job, top)
            for tap in range(job.taps):
                _find_tap(job, top, tap)
