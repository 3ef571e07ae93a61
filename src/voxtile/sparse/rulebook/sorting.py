"""A stable radix sort of rows by the upper bits of their keys. A pass takes three launches."""

import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel

BITS = tl.constexpr(11)  # of a digit, and of a place in a block
BLOCK = tl.constexpr(1 << BITS.value)  # rows that a program sorts, and values of a digit
SCANNED_DIGITS, SCANNED_BLOCKS = tl.constexpr(64), tl.constexpr(64)


@triton.jit
def _bitonic_sort(values: tl.tensor) -> tl.tensor:
    """As `tl.sort`, which the interpreter takes seconds for, of values that are not negative."""
    values = tl.reshape(values, [2] * BITS)
    place = tl.reshape(tl.arange(0, BLOCK), [2] * BITS)
    for stage in tl.static_range(1, BITS + 1):
        for bit in tl.static_range(stage - 1, -1, -1):
            partner = tl.sum(values, BITS - 1 - bit, keep_dims=True) - values
            is_larger = (place >> bit ^ place >> stage) & 1 != 0
            values = tl.where(is_larger, tl.maximum(values, partner), tl.minimum(values, partner))
    return tl.reshape(values, [BLOCK])


@triton.jit
def _own(scratch: tl.tensor, block: tl.tensor) -> tl.tuple:
    """A block's sorted digits with their lanes, where each digit starts, and how far it moves."""
    own = scratch + (1 + 3 * block) * BLOCK
    return own, own + BLOCK, own + 2 * BLOCK


@triton.jit
def sort_block(digit: tl.tensor, used: tl.tensor, scratch: tl.tensor) -> None:
    """The end of a kernel that finds a digit for each of its program's BLOCK places."""
    entries, starts, _ = _own(scratch, tl.program_id(0))
    lane = tl.arange(0, BLOCK)
    # Unused places are the last, and stay so.
    tl.store(entries + lane, _bitonic_sort(tl.where(used, digit, BLOCK - 1) << BITS | lane))
    tl.debug_barrier()
    start = tl.zeros((BLOCK,), tl.int32)
    for bit in tl.static_range(BITS - 1, -1, -1):
        start += (tl.load(entries + start + (1 << bit) - 1) >> BITS < lane).to(tl.int32) << bit
    tl.store(starts + lane, start + (tl.load(entries + start) >> BITS < lane).to(tl.int32))


@Kernel
def count_digits(scratch: tl.tensor, blocks: tl.int32) -> None:
    """The first BLOCK elements of `scratch` get each digit's start in the whole order."""
    digits = tl.program_id(0) * SCANNED_DIGITS + tl.arange(0, SCANNED_DIGITS)
    digit = digits[None, :]
    smaller = tl.zeros((SCANNED_DIGITS,), tl.int32)
    earlier = smaller
    for first in range(0, blocks, SCANNED_BLOCKS):
        block = (first + tl.arange(0, SCANNED_BLOCKS))[:, None]
        _, starts, moves = _own(scratch, block)
        start = tl.load(starts + digit, block < blocks, other=0)
        end = tl.load(starts + digit + 1, (block < blocks) & (digit + 1 < BLOCK), other=BLOCK)
        count = tl.where(block < blocks, end - start, 0)
        move = earlier[None, :] + tl.cumsum(count, 0) - count - start
        tl.store(moves + digit, move, block < blocks)
        smaller += tl.sum(start, 0)
        earlier += tl.sum(count, 0)
    tl.store(scratch + digits, smaller)


@Kernel
def place_rows(
    scratch: tl.tensor,
    count: tl.int32,
    previous: tl.tensor,
    has_previous: tl.int32,
    order: tl.tensor,
) -> None:
    entries, _, moves = _own(scratch, tl.program_id(0))
    first, lane = tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    entry, used = tl.load(entries + lane), first + lane < count
    digit, row = entry >> BITS, first + entry % BLOCK
    if has_previous:
        row = tl.load(previous + row, used)
    tl.store(order + tl.load(scratch + digit) + tl.load(moves + digit) + lane, row, used)


_COUNT, _PLACE = count_digits.bind(num_warps=8), place_rows.bind(num_warps=8)


def new_scratch(like: Tensor, count: int) -> tuple[Tensor, int]:
    """Memory for sorting `count` rows, and their number of blocks."""
    blocks = ceil_div(count, BLOCK.value)
    return like.new_empty((1 + 3 * blocks) * BLOCK.value), blocks


def finish_pass(scratch: Tensor, count: int, previous: Tensor | None) -> Tensor:
    """The rows in order, once `sort_block` has seen their digits in the `previous` order."""
    order, blocks = scratch.new_empty(count), ceil_div(count, BLOCK.value)
    _COUNT.launch(BLOCK.value // SCANNED_DIGITS.value, (scratch, blocks))
    earlier = (scratch, 0) if previous is None else (previous, 1)
    _PLACE.launch(blocks, (scratch, count, *earlier, order))
    return order
