"""Kernels that follow each tap from each row into another grid.

They read the row count and the grid from a header. Rows of a buffer beyond that count are ignored,
and have no neighbours.
"""

import itertools
import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.geometry import TapRule
from voxtile.sparse.rulebook import bitmap, hashing
from voxtile.sparse.rulebook.header import COUNT, GRID

BITMAP_LANES, BITMAP_WARPS = 512, 4
MOST_CLASSES = 4096
MOST_LISTED_TAPS = 256  # of a table, since the code for each word of its masks is written out
CLEARED = tl.constexpr(512)  # entries of a table in a step


@triton.jit
def _rows_and_word(WORDS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, and which word of 32 taps it serves."""
    program = tl.program_id(0)
    return program // WORDS * ROWS + tl.arange(0, ROWS), program % WORDS


@triton.jit
def _site(coords: tl.tensor, header: tl.tensor, row: tl.tensor, AXES: tl.constexpr) -> tl.tuple:
    """Each row's coordinates, and whether it is in use."""
    used = row < tl.load(header + COUNT).to(tl.int32)
    site = ()  # type: tl.tuple
    for column in tl.static_range(1 + AXES):
        site += (tl.load(coords + row.to(tl.int64) * (1 + AXES) + column, used, other=0),)
    return site, used


@triton.jit
def _taps(
    site: tl.tuple,
    lane: tl.tensor,
    rule: tl.tensor,
    MODULUS: tl.constexpr,
    CLASSES: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The tap that each lane follows from each site.

    Under a stride, most taps lead nowhere from a site. Those that may are listed after the rule,
    for each class of positions modulo MODULUS.
    """
    site_class = 0
    for axis in tl.static_range(len(MODULUS)):
        if MODULUS[axis] > 1:
            site_class = site_class * MODULUS[axis] + site[1 + axis] % MODULUS[axis]
    # With its classes innermost, the list is read in the layout of the rest, and not in vectors.
    place = lane * CLASSES + site_class
    return tl.load(rule + len(MODULUS) * 2 * TAPS + place) if CLASSES > 1 else lane


@triton.jit
def _follow(
    site: tl.tuple,
    tap: tl.tensor,
    valid: tl.tensor,
    far_header: tl.tensor,
    rule: tl.tensor,
    TAPS: tl.constexpr,
    DIVISOR: tl.constexpr,
    MULTIPLIER: tl.constexpr,
) -> tl.tensor:
    """Where each tap leads from each site, as a key and as coordinates, and whether it does.

    `rule` is int32 [axes, 2, taps]: the shifts, then the phases.
    """
    real = tap < TAPS
    valid = valid & real & (site[0] < tl.load(far_header + GRID).to(tl.int32))
    key, far_site = site[0].to(tl.int64), (site[0],)  # type: tl.tensor, tl.tuple
    for axis in tl.static_range(len(DIVISOR)):
        position, shifts = site[1 + axis], rule + axis * 2 * TAPS
        if DIVISOR[axis] > 1:
            valid = valid & (position % DIVISOR[axis] == tl.load(shifts + TAPS + tap, real))
        reached = position // DIVISOR[axis] * MULTIPLIER[axis] + tl.load(shifts + tap, real)
        size = tl.load(far_header + GRID + 1 + axis).to(tl.int32)
        valid = valid & (reached >= 0) & (reached < size)
        key = key * size + reached
        far_site += (reached,)
    return key, far_site, valid


@triton.jit
def _clear_rows(
    neighbours: tl.tensor, capacity: tl.tensor, TAPS: tl.constexpr, ROWS: tl.constexpr
) -> None:
    top = tl.program_id(0) * ROWS
    neighbours += top.to(tl.int64) * TAPS
    entries = tl.minimum(capacity - top, ROWS) * TAPS
    for first in range(0, ROWS * TAPS, CLEARED):
        place = first + tl.arange(0, CLEARED)
        tl.store(neighbours + place, -1, place < entries)
    tl.debug_barrier()  # other threads overwrite these


@Kernel
def find_neighbours(
    coords: tl.tensor,
    header: tl.tensor,
    source_header: tl.tensor,
    rule: tl.tensor,
    lookup: tl.tensor,
    size: tl.int32,
    room: tl.int32,
    levels: tl.int32,
    neighbours: tl.tensor,
    masks: tl.tensor,
    capacity: tl.int32,
    HASHED: tl.constexpr,
    IDENTITY_TAP: tl.constexpr,
    MODULUS: tl.constexpr,
    CLASSES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVISOR: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """`lookup` is a hash table of `size` slots, or a bitmap with `size` words on top."""
    rows, word = _rows_and_word(WORDS, ROWS)
    row, lane = rows[:, None], word * 32 + tl.arange(0, TAP_LANES)[None, :]
    site, used = _site(coords, header, row, len(DIVISOR))
    tap = _taps(site, lane, rule, MODULUS, CLASSES, TAPS)
    key, _, valid = _follow(site, tap, used, source_header, rule, TAPS, DIVISOR, MULTIPLIER)
    wanted = valid & (tap != IDENTITY_TAP)
    if HASHED or CLASSES == 1:
        # Flat tensors keep one layout throughout the search, with adjacent taps in adjacent lanes.
        key, wanted = tl.ravel(key), tl.ravel(wanted)
    if HASHED:
        source = hashing.value_of(lookup, size, key, wanted)
    else:
        source = bitmap.descend(lookup, size, room, levels, levels, key, wanted)
    source = tl.where(valid & (tap == IDENTITY_TAP), row, tl.reshape(source, (ROWS, TAP_LANES)))
    stored = (row < capacity) & (tap < TAPS)
    if CLASSES > 1:  # this program has whole rows, and follows only some of their taps
        _clear_rows(neighbours, capacity, TAPS, ROWS)
        stored &= source >= 0
    tl.store(neighbours + row.to(tl.int64) * TAPS + tap, source, stored)
    for own in tl.static_range((TAPS + 31) // 32 if CLASSES > 1 else 1):
        found = (source >= 0) & (tap // 32 == own) if CLASSES > 1 else source >= 0
        mask = tl.sum(found.to(tl.int32) << tap % 32, 1)
        tl.store(masks + (word + own).to(tl.int64) * capacity + rows, mask, rows < capacity)


@Kernel
def enter_reached(
    coords: tl.tensor,
    header: tl.tensor,
    far_header: tl.tensor,
    rule: tl.tensor,
    lookup: tl.tensor,
    top: tl.int32,
    room: tl.int32,
    levels: tl.int32,
    level: tl.int32,
    far_coords: tl.tensor,
    MODULUS: tl.constexpr,
    CLASSES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVISOR: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """Mark the reached sites on one level of a bitmap or, after the last, in `far_coords`."""
    AXES: tl.constexpr = len(DIVISOR)
    rows, word = _rows_and_word(WORDS, ROWS)
    site, used = _site(coords, header, rows[:, None], AXES)
    tap = _taps(site, word * 32 + tl.arange(0, TAP_LANES)[None, :], rule, MODULUS, CLASSES, TAPS)
    key, far_site, valid = _follow(site, tap, used, far_header, rule, TAPS, DIVISOR, MULTIPLIER)
    if far_coords is None:
        bitmap.mark(lookup, top, room, levels, level, key, valid)
    else:
        far_row = bitmap.descend(lookup, top, room, levels, levels, key, valid).to(tl.int64)
        for column in tl.static_range(1 + AXES):
            tl.store(far_coords + far_row * (1 + AXES) + column, far_site[column], valid)


class Plan(NamedTuple):
    variant: Variant
    rule: Tensor

    def programs(self, rows: int) -> int:
        constants = self.variant.constants
        count: int = ceil_div(rows, constants["ROWS"]) * constants["WORDS"]
        return count


def _plan(
    kernel: Kernel,
    rule: TapRule,
    device: torch.device,
    lanes: int,
    may_list: bool,
    **constants: object,
) -> Plan:
    """For programs of `lanes`."""
    taps, is_listed = rule.geometry.taps, may_list and math.prod(rule.divisor) <= MOST_CLASSES
    modulus = rule.divisor if is_listed else (1,) * len(rule.divisor)
    classes: dict[tuple[int, ...], list[int]] = {
        phase: [] for phase in itertools.product(*map(range, modulus))
    }
    for tap, phase in enumerate(rule.phases):
        classes[phase if is_listed else (0,) * len(phase)].append(tap)
    longest = max(map(len, classes.values()))
    tap_lanes, words = min(power_of_two(longest), 32), ceil_div(longest, 32)
    listed = [each + [taps] * (tap_lanes * words - len(each)) for each in classes.values()]
    fields = torch.tensor([rule.shifts, rule.phases]).permute(2, 0, 1), torch.tensor(listed).T
    variant = kernel.bind(
        MODULUS=modulus,
        CLASSES=len(classes),
        TAPS=taps,
        DIVISOR=rule.divisor,
        MULTIPLIER=rule.multiplier,
        WORDS=words,
        ROWS=lanes // tap_lanes,
        TAP_LANES=tap_lanes,
        **constants,
    )
    return Plan(variant, torch.cat([each.flatten() for each in fields]).to(device, torch.int32))


@cache
def finding(rule: TapRule, device: torch.device, hashed: bool, identity_tap: int | None) -> Plan:
    lanes, warps = (hashing.LANES, 1) if hashed else (BITMAP_LANES, BITMAP_WARPS)
    may_list = rule.fan_out <= 32 and rule.geometry.taps <= MOST_LISTED_TAPS
    constants = {"HASHED": hashed, "IDENTITY_TAP": -1 if identity_tap is None else identity_tap}
    return _plan(find_neighbours, rule, device, lanes, may_list, num_warps=warps, **constants)


@cache
def entering(rule: TapRule, device: torch.device) -> Plan:
    return _plan(enter_reached, rule, device, BITMAP_LANES // 2, True, num_warps=BITMAP_WARPS)
