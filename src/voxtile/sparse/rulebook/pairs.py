"""A neighbour table as a list of (source, target) pairs for each tap, for the weight gradient."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel

STEP_ROWS = 1024
MOST_SPANS = 512  # every span sums the counts of all the spans before it


class Pairs(NamedTuple):
    """Taps from `listed` on read the list of the opposite tap, with its two sides swapped."""

    lists: Tensor  # [2, listed, capacity]: sources, then targets, packed to the front
    counts: Tensor  # [taps]


@triton.jit
def _paired(masks: tl.tensor, capacity: tl.tensor, row: tl.tensor, tap: tl.tensor) -> tl.tensor:
    """1 for the rows that have a source at this tap, else 0."""
    word = tl.load(masks + (tap // 32).to(tl.int64) * capacity + row, row < capacity, other=0)
    return word >> tap % 32 & 1


@Kernel
def count_pairs(
    masks: tl.tensor,
    capacity: tl.int32,
    span_rows: tl.int32,
    listed: tl.int32,
    span_counts: tl.tensor,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    span, tap = tl.program_id(0) // listed, tl.program_id(0) % listed
    count = tl.zeros((ROWS,), tl.int32)
    for first in range(span * span_rows, (span + 1) * span_rows, ROWS):
        count += _paired(masks, capacity, first + tl.arange(0, ROWS), tap)
    tl.store(span_counts + tap * SPANS + span, tl.sum(count))


@Kernel
def list_pairs(
    masks: tl.tensor,
    capacity: tl.int32,
    span_rows: tl.int32,
    listed: tl.int32,
    span_counts: tl.tensor,
    neighbours: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    span, tap = tl.program_id(0) // listed, tl.program_id(0) % listed
    earlier = tl.arange(0, SPANS)
    count = tl.sum(tl.load(span_counts + tap * SPANS + earlier, earlier < span, other=0))
    sources = lists + tap.to(tl.int64) * capacity
    targets = lists + (listed + tap).to(tl.int64) * capacity
    for first in range(span * span_rows, (span + 1) * span_rows, ROWS):
        row = first + tl.arange(0, ROWS)
        paired = _paired(masks, capacity, row, tap)
        source = tl.load(neighbours + tap + row.to(tl.int64) * TAPS, paired != 0)
        place = count + tl.cumsum(paired, 0) - 1
        tl.store(sources + place, source, paired != 0)
        tl.store(targets + place, row, paired != 0)
        count += tl.sum(paired)
    if (span + 1) * span_rows >= capacity:
        tl.store(counts + tap, count)
        tl.store(counts + (TAPS - 1 - tap), count, TAPS - 1 - tap >= listed)


def pair_lists(neighbours: Tensor, masks: Tensor, symmetric: bool) -> Pairs:
    (capacity, taps), new = neighbours.shape, neighbours.new_empty
    listed = taps // 2 + 1 if symmetric else taps
    span_rows = max(ceil_div(capacity, MOST_SPANS * STEP_ROWS), 1) * STEP_ROWS
    programs = max(ceil_div(capacity, span_rows), 1) * listed
    spanned = masks, capacity, span_rows, listed, new(listed, MOST_SPANS)
    constants = {"ROWS": STEP_ROWS, "SPANS": MOST_SPANS}
    pairs = Pairs(new(2, listed, capacity), new(taps))
    count_pairs(programs, *spanned, **constants)
    list_pairs(programs, *spanned, neighbours, *pairs, TAPS=taps, **constants)
    return pairs
