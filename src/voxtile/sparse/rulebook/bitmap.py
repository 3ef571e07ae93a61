"""A set of keys that knows each key's place in sorted order, without a sort.

It is a tree of 64-bit words. The top level has a bit for every range of keys. Each set bit owns a
word of the next level, which splits its range in 64, down to single keys. A bit's rank among the
set bits of its level is the place of its word or, on the last level, that of its key.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div, round_up
from voxtile.runtime.launch import Kernel
from voxtile.sparse.rulebook.header import COUNT, TICKET
from voxtile.sparse.scanning import count_before, count_bits

BLOCK = tl.constexpr(2048)  # words that one program counts
LEAST_TOP = 2**17  # words that the top level may always take, to save a level's two launches


class Layout(NamedTuple):
    """One int64 buffer holds every level's words, their int32 ranks, and each block's base."""

    top: int  # words on the top level
    room: int  # words on each later one
    levels: int

    @staticmethod
    def of(cells: int, most_keys: int) -> "Layout":
        top, levels = ceil_div(max(cells, 1), 64), 1
        while top > max(LEAST_TOP, 2 * most_keys):
            top, levels = ceil_div(top, 64), levels + 1
        return Layout(round_up(top, BLOCK.value), round_up(max(most_keys, 1), BLOCK.value), levels)

    @property
    def words(self) -> int:
        return self.top + self.room * (self.levels - 1)

    @property
    def cells(self) -> int:
        """Of the largest grid that it can hold."""
        return self.top << 6 * self.levels

    @property
    def size(self) -> int:
        return self.words + ceil_div(self.words + self.words // BLOCK.value, 2)


@triton.jit
def _level(
    bitmap: tl.tensor, top: tl.tensor, room: tl.tensor, levels: tl.tensor, level: tl.tensor
) -> tl.tuple:
    """Pointers to a level's words, ranks and bases."""
    words = top + room.to(tl.int64) * (levels - 1)
    start = tl.where(level == 0, 0, top + room.to(tl.int64) * (level - 1))
    ranks = (bitmap + words).to(tl.pointer_type(tl.int32))
    return bitmap + start, ranks + start, ranks + words + start // BLOCK


@triton.jit
def descend(
    bitmap: tl.tensor,
    top: tl.tensor,
    room: tl.tensor,
    levels: tl.tensor,
    depth: tl.tensor,
    key: tl.tensor,
    active: tl.tensor,
) -> tl.tensor:
    """Each key's word on level `depth` or, past the last level, its rank. -1 if it is absent."""
    place = (key >> 6 * levels).to(tl.int32)
    for level in range(depth):
        words, ranks, bases = _level(bitmap, top, room, levels, level)
        # The key's bit goes to the top, and only the bits below it stay.
        word = tl.load(words + place, active, other=0) << (~key >> 6 * (levels - 1 - level) & 63)
        active = word < 0
        before = tl.load(bases + place // BLOCK, active) + tl.load(ranks + place, active)
        place = before + count_bits(word) - 1
    return tl.where(active, place, -1)


@triton.jit
def mark(
    bitmap: tl.tensor,
    top: tl.tensor,
    room: tl.tensor,
    levels: tl.tensor,
    level: tl.tensor,
    key: tl.tensor,
    active: tl.tensor,
) -> None:
    """Set the keys' bits on a level. Those above it must be marked and ranked."""
    place = descend(bitmap, top, room, levels, level, key, active)
    words, _, _ = _level(bitmap, top, room, levels, level)
    bit = tl.full(key.shape, 1, tl.int64) << (key >> 6 * (levels - 1 - level) & 63)
    tl.atomic_or(words + place, bit, active, sem="relaxed")


@Kernel
def rank_bits(
    bitmap: tl.tensor,
    top: tl.int32,
    room: tl.int32,
    levels: tl.int32,
    level: tl.int32,
    header: tl.tensor,
) -> None:
    words, ranks, bases = _level(bitmap, top, room, levels, level)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    counts = count_bits(tl.load(words + place))
    before = count_before(counts, bases, header + TICKET, header + COUNT, BLOCK)
    tl.store(ranks + place, before, counts > 0)


_RANK = rank_bits.bind(num_warps=8)


def rank(bitmap: Tensor, layout: Layout, level: int, header: Tensor) -> None:
    """Rank a marked level, and leave the number of its set bits as the header's count."""
    words = layout.room if level else layout.top
    _RANK.launch(words // BLOCK.value, (bitmap, *layout, level, header))
