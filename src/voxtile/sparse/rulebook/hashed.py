"""Sites found in a hash table, by Triton kernels.

The kernels read the row count and the grid from a header on the device. Rows of a buffer beyond
that count are ignored, and have no neighbours.
"""

from functools import cache, cached_property
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import Grid, TapRule
from voxtile.sparse.rulebook import hashing
from voxtile.sparse.rulebook.sites import Sites
from voxtile.sparse.rulebook.tiled import TiledTable

# The int64 header: the row count, what inspection found, then the grid.
COUNT, FIRST_OUTSIDE, DUPLICATES, GRID = map(tl.constexpr, range(4))
# The fields of a rule on the device, which is int32 [axes, RULE_FIELDS, taps].
DIVISOR, MULTIPLIER, PHASE, SHIFT, RULE_FIELDS = map(tl.constexpr, range(5))

# A search loop lasts as long as its slowest lane, so programs are one warp with few lanes.
LANES = 128
SWEEP = 2048  # slots or rows for each program of the kernels that do not search


@triton.jit
def _site_keys(
    coords: tl.tensor, header: tl.tensor, row: tl.tensor, AXES: tl.constexpr
) -> tl.tensor:
    """Each row's key, and whether the row is in use and inside the grid."""
    used = row < tl.load(header + COUNT)
    inside = used
    key = tl.zeros(row.shape, tl.int64)
    for axis in tl.static_range(1 + AXES):
        size = tl.load(header + GRID + axis)
        position = tl.load(coords + row * (1 + AXES) + axis, used, other=0)
        inside = inside & (position >= 0) & (position < size)
        key = key * size + position
    return key, used, inside


@triton.jit
def _rows_of_slots(table: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The rows follow the keys in one buffer. Unsigned, its initial -1 loses to every row."""
    return (table + slots).to(tl.pointer_type(tl.uint32))


@Kernel
def enter_keys(
    coords: tl.tensor,
    header: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    key, _, inside = _site_keys(coords, header, row, AXES)
    hashing.insert(table, slots, key, inside)


@Kernel
def enter_rows(
    coords: tl.tensor,
    copy: tl.tensor,
    header: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Give each key its lowest row. With `copy`, also copy the coordinates and report on them."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    key, used, inside = _site_keys(coords, header, row, AXES)
    holder = _rows_of_slots(table, slots) + hashing.find(table, slots, key, inside)
    rival = tl.atomic_min(holder, row.to(tl.uint32), inside, sem="relaxed").to(tl.int32)
    if copy is not None:
        for axis in tl.static_range(1 + AXES):
            place = row * (1 + AXES) + axis
            tl.store(copy + place, tl.load(coords + place, used).to(tl.int32), used)
        if tl.max((inside & (rival >= 0)).to(tl.int32)) > 0:
            tl.store(header + DUPLICATES, 1)
        first_outside = tl.min(tl.where(used & ~inside, row, 2**30))
        tl.atomic_min(header + FIRST_OUTSIDE, first_outside, first_outside < 2**30, sem="relaxed")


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
    """The key in the far grid that each tap leads to from each row, and whether it leads there."""
    used = row < tl.load(header + COUNT)
    real = tap < TAPS
    valid = used & real
    site = coords + row.to(tl.int64) * (1 + AXES)
    key = tl.load(site, used, other=0).to(tl.int64)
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
    return key, valid


@Kernel
def find_neighbours(
    coords: tl.tensor,
    header: tl.tensor,
    source_header: tl.tensor,
    rule: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    neighbours: tl.tensor,
    masks: tl.tensor,
    capacity: tl.int32,
    IDENTITY_TAP: tl.constexpr,
    AXES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDES: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    rows, word = _rows_and_word(TAPS, ROWS)
    row, bit = rows[:, None], tl.arange(0, TAP_LANES)[None, :]
    tap = word * 32 + bit
    key, valid = _follow(coords, header, source_header, rule, row, tap, AXES, TAPS, DIVIDES)
    # Flat tensors keep one layout throughout the search, with adjacent taps in adjacent lanes.
    slot = hashing.find(table, slots, tl.ravel(key), tl.ravel(valid & (tap != IDENTITY_TAP)))
    source = tl.load(_rows_of_slots(table, slots) + slot, slot >= 0).to(tl.int32)
    source = tl.reshape(tl.where(slot >= 0, source, -1), (ROWS, TAP_LANES))
    source = tl.where(valid & (tap == IDENTITY_TAP), row, source)
    tl.store(neighbours + row.to(tl.int64) * TAPS + tap, source, (row < capacity) & (tap < TAPS))
    mask = tl.sum((source >= 0).to(tl.int32) << bit, 1)
    tl.store(masks + word.to(tl.int64) * capacity + rows, mask, rows < capacity)


@Kernel
def enter_reached(
    coords: tl.tensor,
    header: tl.tensor,
    far_header: tl.tensor,
    rule: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    AXES: tl.constexpr,
    TAPS: tl.constexpr,
    DIVIDES: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    rows, word = _rows_and_word(TAPS, ROWS)
    tap = word * 32 + tl.arange(0, TAP_LANES)[None, :]
    key, valid = _follow(coords, header, far_header, rule, rows[:, None], tap, AXES, TAPS, DIVIDES)
    hashing.insert(table, slots, tl.ravel(key), tl.ravel(valid))


@Kernel
def collect_keys(
    table: tl.tensor, slots: tl.int32, header: tl.tensor, keys: tl.tensor, SLOTS: tl.constexpr
) -> None:
    """List the table's keys in any order, and count them in the header."""
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    key = tl.load(table + slot, slot < slots, other=-1)
    held = (key >= 0).to(tl.int32)
    start = tl.atomic_add(header + COUNT, tl.sum(held).to(tl.int64), sem="relaxed")
    tl.store(keys + start + tl.cumsum(held, 0) - 1, key, key >= 0)


@Kernel
def decode_keys(
    keys: tl.tensor,
    order: tl.tensor,
    header: tl.tensor,
    coords: tl.tensor,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    used = row < tl.load(header + COUNT)
    key = tl.load(keys + tl.load(order + row, used, other=0), used, other=0)
    for axis in tl.static_range(AXES, -1, -1):
        size = tl.load(header + GRID + axis)
        tl.store(coords + row * (1 + AXES) + axis, (key % size).to(tl.int32), used)
        key = key // size


@cache
def _device_rule(rule: TapRule, device: torch.device) -> tuple[Tensor, dict[str, int]]:
    """The rule as a tensor, and the constants of the kernels that follow it."""
    taps = rule.geometry.taps
    fields = [[rule.divisor] * taps, [rule.multiplier] * taps, rule.phases, rule.shifts]
    tensor = torch.tensor(fields, dtype=torch.int32).permute(2, 0, 1).contiguous().to(device)
    lanes = min(power_of_two(taps), 32)
    constants = {"AXES": len(rule.divisor), "TAPS": taps, "DIVIDES": max(rule.divisor) > 1}
    return tensor, constants | {"ROWS": LANES // lanes, "TAP_LANES": lanes, "num_warps": 1}


def _programs(rows: int, constants: dict[str, int]) -> int:
    return ceil_div(rows, constants["ROWS"]) * ceil_div(constants["TAPS"], 32)


def _header(count: int, grid: Grid, device: torch.device) -> Tensor:
    return torch.tensor([count, count, 0, *grid]).to(device, non_blocking=True)


class HashedSites(Sites):
    def __init__(
        self, coords: Tensor, grid: Grid, chip: Chip, header: Tensor | None = None
    ) -> None:
        super().__init__(coords, grid)
        self.chip = chip
        self.header = _header(len(coords), grid, coords.device) if header is None else header
        self._slots = hashing.slot_count(len(coords), 4)

    @cached_property
    def _lookup(self) -> Tensor:
        return self._enter(self.coords, copy=None)

    def _enter(self, coords: Tensor, copy: Tensor | None) -> Tensor:
        size = self._slots + ceil_div(self._slots, 2)
        table = torch.full((size,), -1, dtype=torch.int64, device=coords.device)
        programs = ceil_div(len(coords), LANES // 2)
        constants = {"AXES": len(self.grid) - 1, "ROWS": LANES // 2, "num_warps": 1}
        enter_keys(programs, coords, self.header, table, self._slots, **constants)
        enter_rows(programs, coords, copy, self.header, table, self._slots, **constants)
        return table

    def _copy_and_inspect(self, coords: Tensor) -> tuple[int, bool]:
        self._lookup = self._enter(coords.contiguous(), copy=self.coords)
        report = self.header.tolist()
        return report[FIRST_OUTSIDE], bool(report[DUPLICATES])

    def _reach(self, rule: TapRule, grid: Grid, most: int) -> "HashedSites":
        device = self.coords.device
        header = _header(0, grid, device)
        slots = hashing.slot_count(most, 2)
        table = torch.full((slots,), -1, dtype=torch.int64, device=device)
        fields, constants = _device_rule(rule, device)
        programs = _programs(len(self.coords), constants)
        enter_reached(programs, self.coords, self.header, header, fields, table, slots, **constants)
        keys = table.new_empty(most)
        collect_keys(ceil_div(slots, SWEEP), table, slots, header, keys, SLOTS=SWEEP)
        count = header.tolist()[COUNT]
        keys = keys[:count]
        order = torch.argsort(keys.int() if prod(grid) <= 2**31 else keys)  # half the radix passes
        coords = self.coords.new_empty(count, len(grid))
        programs = ceil_div(count, LANES)
        decode_keys(programs, keys, order, header, coords, AXES=len(grid) - 1, ROWS=LANES)
        return HashedSites(coords, grid, self.chip, header)

    def table(
        self, targets: "HashedSites", rule: TapRule, identity_tap: int | None = None
    ) -> TiledTable:
        capacity = len(targets.coords)
        neighbours = self.coords.new_empty(capacity, len(rule.shifts))
        masks = self.coords.new_empty(ceil_div(len(rule.shifts), 32), capacity)
        fields, constants = _device_rule(rule, neighbours.device)
        find_neighbours(
            _programs(capacity, constants),
            *(targets.coords, targets.header, self.header, fields, self._lookup, self._slots),
            *(neighbours, masks, capacity),
            IDENTITY_TAP=-1 if identity_tap is None else identity_tap,
            **constants,
        )
        return TiledTable(neighbours, identity_tap, masks, rule.geometry, targets.header, self.chip)
