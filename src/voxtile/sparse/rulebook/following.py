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

from voxtile.runtime.indexing import ceil_div, power_of_two, round_up
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.geometry import TapRule
from voxtile.sparse.rulebook import bitmap, hashing
from voxtile.sparse.rulebook.header import COUNT, GRID

BITMAP_LANES, BITMAP_WARPS = 512, 4
MOST_CLASSES = 4096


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
    TAPS: tl.constexpr,
    DIVISOR: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """`lookup` is a hash table of `size` slots, or a bitmap with `size` words on top."""
    rows, word = _rows_and_word(WORDS, ROWS)
    row, bit = rows[:, None], tl.arange(0, TAP_LANES)[None, :]
    tap = word * 32 + bit
    site, used = _site(coords, header, row, len(DIVISOR))
    key, _, valid = _follow(site, tap, used, source_header, rule, TAPS, DIVISOR, MULTIPLIER)
    # Flat tensors keep one layout throughout the search, with adjacent taps in adjacent lanes.
    key, wanted = tl.ravel(key), tl.ravel(valid & (tap != IDENTITY_TAP))
    if HASHED:
        source = hashing.value_of(lookup, size, key, wanted)
    else:
        source = bitmap.descend(lookup, size, room, levels, levels, key, wanted)
    source = tl.where(valid & (tap == IDENTITY_TAP), row, tl.reshape(source, (ROWS, TAP_LANES)))
    tl.store(neighbours + row.to(tl.int64) * TAPS + tap, source, (row < capacity) & (tap < TAPS))
    mask = tl.sum((source >= 0).to(tl.int32) << bit, 1)
    tl.store(masks + word.to(tl.int64) * capacity + rows, mask, rows < capacity)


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
    """Mark the reached sites on one level of a bitmap or, after the last, in `far_coords`.

    Under a stride, most taps lead nowhere from a site. Those that may are listed after the rule,
    for each class of positions modulo MODULUS.
    """
    AXES: tl.constexpr = len(DIVISOR)
    rows, word = _rows_and_word(WORDS, ROWS)
    site, used = _site(coords, header, rows[:, None], AXES)
    site_class = 0
    for axis in tl.static_range(AXES):
        if MODULUS[axis] > 1:
            site_class = site_class * MODULUS[axis] + site[1 + axis] % MODULUS[axis]
    # With its classes innermost, the list is read in the layout of the rest, and not in vectors.
    place = (word * 32 + tl.arange(0, TAP_LANES)[None, :]) * CLASSES + site_class
    tap = tl.load(rule + AXES * 2 * TAPS + place) if CLASSES > 1 else place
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


def _constants(rule: TapRule, taps: int, lanes: int, warps: int) -> dict[str, object]:
    """For programs of `lanes` that follow `taps` from each row."""
    tap_lanes = min(power_of_two(taps), 32)
    return {
        "TAPS": rule.geometry.taps,
        "DIVISOR": rule.divisor,
        "MULTIPLIER": rule.multiplier,
        "WORDS": ceil_div(taps, 32),
        "ROWS": lanes // tap_lanes,
        "TAP_LANES": tap_lanes,
        "num_warps": warps,
    }


def _fields(rule: TapRule) -> Tensor:
    return torch.tensor([rule.shifts, rule.phases], dtype=torch.int32).permute(2, 0, 1).flatten()


@cache
def finding(rule: TapRule, device: torch.device, hashed: bool, identity_tap: int | None) -> Plan:
    program = (hashing.LANES, 1) if hashed else (BITMAP_LANES, BITMAP_WARPS)
    variant = find_neighbours.bind(
        HASHED=hashed,
        IDENTITY_TAP=-1 if identity_tap is None else identity_tap,
        **_constants(rule, rule.geometry.taps, *program),
    )
    return Plan(variant, _fields(rule).to(device))


@cache
def entering(rule: TapRule, device: torch.device) -> Plan:
    taps, is_listed = rule.geometry.taps, math.prod(rule.divisor) <= MOST_CLASSES
    modulus = rule.divisor if is_listed else (1,) * len(rule.divisor)
    classes: dict[tuple[int, ...], list[int]] = {
        phase: [] for phase in itertools.product(*map(range, modulus))
    }
    for tap, phase in enumerate(rule.phases):
        classes[phase if is_listed else (0,) * len(phase)].append(tap)
    longest = max(map(len, classes.values()))
    width = min(power_of_two(longest), round_up(longest, 32))
    listed = [each + [taps] * (width - len(each)) for each in classes.values()]
    fields = torch.cat([_fields(rule), torch.tensor(listed, dtype=torch.int32).T.flatten()])
    constants = _constants(rule, longest, BITMAP_LANES // 2, BITMAP_WARPS)
    variant = enter_reached.bind(MODULUS=modulus, CLASSES=len(classes), **constants)
    return Plan(variant, fields.to(device))
