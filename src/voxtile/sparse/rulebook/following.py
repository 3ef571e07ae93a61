"""Kernels that follow each tap from each row into another grid.

They read the row count and the grid from a header. Rows of a buffer beyond that count are ignored,
and have no neighbours.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import TapRule
from voxtile.sparse.rulebook import bitmap, hashing
from voxtile.sparse.rulebook.header import COUNT, GRID

# The fields of a rule on the device, which is int32 [axes, RULE_FIELDS, taps].
DIVISOR, MULTIPLIER, PHASE, SHIFT, RULE_FIELDS = map(tl.constexpr, range(5))
BITMAP_LANES, BITMAP_WARPS = 512, 4


@triton.jit
def _rows_and_word(TAPS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """This program's rows, and which word of 32 taps it serves."""
    WORDS: tl.constexpr = (TAPS + 31) // 32
    program = tl.program_id(0)
    return program // WORDS * ROWS + tl.arange(0, ROWS), program % WORDS


@triton.jit
def _follow(
    coords: tl.tensor,
    header: tl.tensor,
    far_header: tl.tensor,
    rule: tl.tensor,
    row: tl.tensor,
    tap: tl.tensor,
    AXES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDES: tl.constexpr,
) -> tl.tensor:
    """Where each tap leads from each row, as a key and as coordinates, and whether it does."""
    used = row < tl.load(header + COUNT)
    real = tap < TAPS
    site = coords + row.to(tl.int64) * (1 + AXES)
    sample = tl.load(site, used, other=0)
    valid = used & real & (sample < tl.load(far_header + GRID).to(tl.int32))
    key, far_site = sample.to(tl.int64), (sample,)  # type: tl.tensor, tl.tuple
    for axis in tl.static_range(AXES):
        fields = rule + axis * RULE_FIELDS * TAPS
        position = tl.load(site + 1 + axis, used, other=0)
        if DIVIDES:
            divisor = tl.load(fields + DIVISOR * TAPS)
            valid = valid & (position % divisor == tl.load(fields + PHASE * TAPS + tap, real))
            position = position // divisor
        else:
            position = position * tl.load(fields + MULTIPLIER * TAPS)
        reached = position + tl.load(fields + SHIFT * TAPS + tap, real)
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
    AXES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDES: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """`lookup` is a hash table of `size` slots, or a bitmap with `size` words on top."""
    rows, word = _rows_and_word(TAPS, ROWS)
    row, bit = rows[:, None], tl.arange(0, TAP_LANES)[None, :]
    tap = word * 32 + bit
    key, _, valid = _follow(coords, header, source_header, rule, row, tap, AXES, TAPS, DIVIDES)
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
    AXES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDES: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """Mark the reached sites on one level of a bitmap or, after the last, in `far_coords`."""
    rows, word = _rows_and_word(TAPS, ROWS)
    row, tap = rows[:, None], word * 32 + tl.arange(0, TAP_LANES)[None, :]
    key, site, valid = _follow(coords, header, far_header, rule, row, tap, AXES, TAPS, DIVIDES)
    if far_coords is None:
        bitmap.mark(lookup, top, room, levels, level, key, valid)
    else:
        far_row = bitmap.descend(lookup, top, room, levels, levels, key, valid).to(tl.int64)
        for axis in tl.static_range(1 + AXES):
            tl.store(far_coords + far_row * (1 + AXES) + axis, site[axis], valid)


@cache
def rule_on_device(rule: TapRule, device: torch.device) -> Tensor:
    taps = rule.geometry.taps
    fields = [[rule.divisor] * taps, [rule.multiplier] * taps, rule.phases, rule.shifts]
    return torch.tensor(fields, dtype=torch.int32).permute(2, 0, 1).contiguous().to(device)


@cache
def constants(rule: TapRule, hashed: bool) -> dict[str, int]:
    taps = rule.geometry.taps
    lanes, warps = (hashing.LANES, 1) if hashed else (BITMAP_LANES, BITMAP_WARPS)
    tap_lanes = min(power_of_two(taps), 32)
    of_rule = {"AXES": len(rule.divisor), "TAPS": taps, "DIVIDES": max(rule.divisor) > 1}
    return of_rule | {"ROWS": lanes // tap_lanes, "TAP_LANES": tap_lanes, "num_warps": warps}


def programs(rows: int, constants: dict[str, int]) -> int:
    return ceil_div(rows, constants["ROWS"]) * ceil_div(constants["TAPS"], 32)
