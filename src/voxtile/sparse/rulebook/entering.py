"""Kernels that enter given coordinates into a hash table, and inspect them on the way."""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.rulebook import hashing
from voxtile.sparse.rulebook.header import COUNT, DUPLICATES, FIRST_OUTSIDE, GRID, UNGROUPED

PROGRAM_ROWS = hashing.LANES // 2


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
    holder = hashing.values(table, slots) + hashing.find(table, slots, key, inside)
    rival = tl.atomic_min(holder, row.to(tl.uint32), inside, sem="relaxed").to(tl.int32)
    if copy is not None:
        for axis in tl.static_range(1 + AXES):
            place = row * (1 + AXES) + axis
            # A captured graph runs on before the host learns of a stray site.
            tl.store(copy + place, tl.load(coords + place, inside, other=0).to(tl.int32), used)
        sample, follows = coords + row * (1 + AXES), used & (row > 0)
        falls = follows & (tl.load(sample, follows) < tl.load(sample - (1 + AXES), follows))
        tl.store(header + UNGROUPED, 1, tl.max(falls.to(tl.int32)) > 0)
        tl.store(header + DUPLICATES, 1, tl.max((inside & (rival >= 0)).to(tl.int32)) > 0)
        first_outside = tl.min(tl.where(used & ~inside, row, 2**30))
        tl.atomic_min(header + FIRST_OUTSIDE, first_outside, first_outside < 2**30, sem="relaxed")


@cache
def _variants(axes: int) -> tuple[Variant, Variant]:
    constants = {"AXES": axes, "ROWS": PROGRAM_ROWS, "num_warps": 1}
    return enter_keys.bind(**constants), enter_rows.bind(**constants)


def enter(coords: Tensor, copy: Tensor | None, header: Tensor, table: Tensor, slots: int) -> None:
    rows, columns = coords.shape
    programs, (for_keys, for_rows) = ceil_div(rows, PROGRAM_ROWS), _variants(columns - 1)
    for_keys.launch(programs, (coords, header, table, slots))
    for_rows.launch(programs, (coords, copy, header, table, slots))
