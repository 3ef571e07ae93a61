"""The gradient of padding: each input element adds up its copies, so nothing is scattered."""

import triton
import triton.language as tl

from voxtile.padding.walking import (
    CIRCULAR,
    CONSTANT,
    MIRROR,
    PLAIN,
    REPLICATE,
    advance,
    everywhere,
    load_at,
    origin,
    place_tile,
    store_tile,
    target_indices,
    tile_elements,
)
from voxtile.runtime.launch import Kernel
from voxtile.tiles import divide


@triton.jit
def _first_at(phase: tl.tensor, least: tl.tensor, axis: tl.tuple) -> tl.tensor:
    """The first output index at a phase, or the end unless least <= phase < period."""
    period = axis.cycle.period.value
    first = phase - axis.cycle.phase + tl.where(phase < axis.cycle.phase, period, 0)
    return tl.where((phase >= least) & (phase < period), first, axis.padded)


@triton.jit
def _copies(index: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """The output indices that show an input index: the first, its first mirror image, and the end.

    Further copies follow each a period apart. A first one at the end means that there is none.
    """
    first, image, end = index, index, axis.padded
    if RULE == CONSTANT:
        first = tl.where(index + axis.before < 0, end, index + axis.before)
    elif RULE == REPLICATE:
        first = tl.where(index == 0, 0, tl.maximum(index + axis.before, 0))
        end = tl.where(index == axis.length - 1, end, tl.minimum(index + axis.before + 1, end))
    elif RULE == CIRCULAR:
        first = _first_at(index + tl.minimum(axis.before, 0), 0, axis)
    elif RULE == MIRROR:
        first = _first_at(index, 0, axis)
        image = _first_at(axis.cycle.turn - index, axis.length, axis)
    return first, image, end


@triton.jit
def _most_copies(
    low: tl.tensor,
    high: tl.tensor,
    axes: tl.tuple,
    RULES: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
) -> tl.tuple:
    """For each of axes[FIRST:END], the most copies of any element from flat index low to high."""
    counts = ()  # type: tl.tuple
    for a in tl.static_range(FIRST, END):
        low, least = divide(low, axes[a].size)
        high, most = divide(high, axes[a].size)
        count = tl.full((), 1, tl.int32)
        if RULES[a] >= REPLICATE:
            borders, wraps = axes[a].borders, low != high
            at_head = wraps | ((least < borders.head) & (most >= borders.edge))
            at_tail = wraps | ((most >= borders.tail) & (least < axes[a].length - borders.edge))
            count = tl.maximum(
                tl.where(at_head, borders.head_copies, 1), tl.where(at_tail, borders.tail_copies, 1)
            )
        counts += (count,)
    return counts


@triton.jit
def _add_copies(
    total: tl.tensor,
    source: tl.tuple,
    cursor: tl.tuple,
    axes: tl.tuple,
    AXIS: tl.constexpr,
    LOOPS: tl.constexpr,
    RULES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Add the gradient of every copy on axes AXIS down to 0, in one nested loop for each.

    On the axes from LOOPS on, the caller knows that no element has a second copy.
    """
    grad, exists, indices, counts = source
    if AXIS < 0:
        total += load_at(grad, cursor, exists, 0.0, RUN).to(total.dtype)
    else:
        axis = axes[AXIS]
        rule: tl.constexpr = CONSTANT if AXIS >= LOOPS and RULES[AXIS] != PLAIN else RULES[AXIS]
        first, image, end = _copies(indices[AXIS], axis, rule)
        for copy in range(counts[AXIS] if rule >= REPLICATE else 1):
            if rule == MIRROR:
                index = (
                    tl.where(copy & 1 == 0, first, image) + (copy >> 1) * axis.cycle.period.value
                )
            elif rule == CIRCULAR:
                index = first + copy * axis.cycle.period.value
            else:
                index = first + copy
            shown = everywhere(index) if rule == PLAIN else index < end
            inner = advance(cursor, index, axis.stride, shown, AXIS >= COLUMN_AXES)
            total = _add_copies(
                total, source, inner, axes, AXIS - 1, LOOPS, RULES, COLUMN_AXES, RUN
            )
    return total


@Kernel
def fold_tiles(
    out: tl.tensor,
    grad: tl.tensor,
    walk: tl.tuple,
    axes: tl.tuple,
    RULES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    BUSY_AXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORE: tl.constexpr,
    OWN: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    top, first = place_tile(walk, ROWS, COLUMNS, len(axes) > COLUMN_AXES, LONG)
    row, column = tile_elements(top, first, walk, ROWS, COLUMNS, OWN)
    indices, exists = target_indices(row, column, walk, axes, COLUMN_AXES, RAGGED)
    counts = _most_copies(tl.maximum(first, 0), first + COLUMNS - 1, axes, RULES, 0, COLUMN_AXES)
    counts += _most_copies(
        top, top + (ROWS - 1) * walk.spacing, axes, RULES, COLUMN_AXES, len(axes)
    )
    element: tl.constexpr = out.dtype.element_ty
    shape: tl.constexpr = (COLUMNS, RUN) if RUN > 1 else (ROWS * COLUMNS,)
    total = tl.zeros(shape, tl.float64 if element == tl.float64 else tl.float32)
    source, cursor = (grad, exists, indices, counts), origin(row, column)
    last: tl.constexpr = len(axes) - 1
    # Most tiles touch no border of the outer axes, and can skip working out their copies.
    outer_copies = counts[last]
    for a in tl.static_range(BUSY_AXES, last):
        outer_copies = tl.maximum(outer_copies, counts[a])
    if outer_copies == 1:
        total = _add_copies(total, source, cursor, axes, last, BUSY_AXES, RULES, COLUMN_AXES, RUN)
    else:
        total = _add_copies(total, source, cursor, axes, last, last, RULES, COLUMN_AXES, RUN)
    store_tile(out, total.to(element), top, first, walk, ROWS, COLUMNS, STORE, OWN, RUN, RAGGED)
