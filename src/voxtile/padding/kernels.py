"""Padding and its gradient. Both walk a dense target, as `tiling` plans it, and gather.

A tile is a 1-D tensor, because Triton's versions lay out scattered 2-D loads differently. The
compiler still sees that a thread's rows share their columns, as long as the two are kept apart.
Where each column is a vector of RUN elements, those take a second axis.
"""

import triton
import triton.language as tl

from voxtile.padding import tiling
from voxtile.runtime.launch import Kernel
from voxtile.tiles import divide, unravel

PLAIN, CONSTANT, REPLICATE, MIRROR, CIRCULAR = (tl.constexpr(int(rule)) for rule in tiling.Rule)


@triton.jit
def _place_tile(
    walk: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HAS_ROWS: tl.constexpr,
    LONG: tl.constexpr,
) -> tl.tuple:
    """The top row and the first column of this program's tile."""
    program = tl.program_id(0).to(tl.int64 if LONG else tl.int32)
    if HAS_ROWS:
        down, across = divide(program, walk.tiles_in_a_row)
        top = down + (down & -walk.spacing) * (ROWS - 1)
        # Starting this much earlier aligns the tile's part of every row.
        skew = (top & walk.grain - 1) * (walk.columns & walk.grain - 1) & walk.grain - 1
        return top, across * COLUMNS - skew
    else:
        return program * 0, program * COLUMNS


@triton.jit
def _elements(
    top: tl.tensor,
    first: tl.tensor,
    walk: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OWN: tl.constexpr,
) -> tl.tuple:
    """The row and column of each element of a tile, in the order in which threads get them."""
    element = tl.arange(0, ROWS * COLUMNS)
    if OWN == 0:
        return top + element % ROWS * walk.spacing, first + element // ROWS
    else:
        lanes: tl.constexpr = COLUMNS // OWN
        column = first + (element % lanes * OWN + element // lanes % OWN)
        return top + element // COLUMNS * walk.spacing if ROWS > 1 else top, column


@triton.jit
def _before_the_end(
    row: tl.tensor, column: tl.tensor, walk: tl.tuple, RAGGED: tl.constexpr
) -> tl.tensor:
    """False past the end of a last row that is shorter than the others."""
    if RAGGED:
        return column < tl.where(row < walk.rows - 1, walk.columns, walk.last_columns)
    else:
        return column == column


@triton.jit
def _target_indices(
    row: tl.tensor,
    column: tl.tensor,
    walk: tl.tuple,
    axes: tl.tuple,
    COLUMN_AXES: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """The index on each axis, and a mask for loads. Clamping spares most loads that mask."""
    row = tl.minimum(row, walk.rows - 1)
    column = tl.minimum(tl.maximum(column, 0), walk.columns - 1)
    indices = unravel(column, axes, 0, COLUMN_AXES) + unravel(row, axes, COLUMN_AXES, len(axes))
    return indices, _before_the_end(row, column, walk, RAGGED)


@triton.jit
def _origin(row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A cursor: the offset and the mask that the row axes give, then those of the column axes."""
    return row.to(tl.int64) * 0, row == row, column * 0, column == column


@triton.jit
def _advance(
    cursor: tl.tuple, index: tl.tensor, stride: tl.tensor, mask: tl.tensor, ON_ROWS: tl.constexpr
) -> tl.tuple:
    row_offset, row_mask, column_offset, column_mask = cursor
    if ON_ROWS:
        return row_offset + index.to(tl.int64) * stride, row_mask & mask, column_offset, column_mask
    else:
        return row_offset, row_mask, column_offset + index * stride, column_mask & mask


@triton.jit
def _load(
    tensor: tl.tensor, cursor: tl.tuple, mask: tl.tensor, other: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    row_offset, row_mask, column_offset, column_mask = cursor
    mask &= row_mask & column_mask
    if RUN > 1:
        vectors = tensor + column_offset.to(tl.int64)[:, None] * RUN
        return tl.load(vectors + tl.arange(0, RUN)[None, :], mask[:, None], other)
    else:
        return tl.load(tensor + row_offset + column_offset, mask, other)


@triton.jit
def _in_target(
    row: tl.tensor, column: tl.tensor, walk: tl.tuple, RAGGED: tl.constexpr
) -> tl.tensor:
    inside = (row < walk.rows) & ((column >= 0) & (column < walk.columns))
    return inside & _before_the_end(row, column, walk, RAGGED)


@triton.jit
def _store(
    target: tl.tensor,
    values: tl.tensor,
    top: tl.tensor,
    first: tl.tensor,
    walk: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORE: tl.constexpr,
    OWN: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    if RUN > 1:
        column = first + tl.arange(0, COLUMNS)[:, None]
        addresses = target + column.to(tl.int64) * RUN + tl.arange(0, RUN)[None, :]
        tl.store(addresses, values, column < walk.columns)
    else:
        if OWN == 0:
            values = values.reshape(COLUMNS, ROWS).permute(1, 0)
        else:
            values = (
                values.reshape(ROWS, OWN, COLUMNS // OWN).permute(0, 2, 1).reshape(ROWS, COLUMNS)
            )
        down, step = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
        start = top.to(tl.int64) * walk.columns + first
        pitch = walk.spacing.to(tl.int64) * walk.columns
        # Both are multiples of STORE, which Triton must see to widen the stores.
        addresses = target + (start // STORE * STORE + down * (pitch // STORE * STORE)) + step
        row = top + down * walk.spacing
        inside = (first >= 0) & (first + COLUMNS <= walk.columns)
        inside &= (first + COLUMNS <= walk.last_columns) | (first >= walk.last_columns)
        if inside | ((first | walk.columns | walk.last_columns) & STORE - 1 == 0):
            # No store straddles the end of a row, so its first column can speak for it.
            tl.store(
                addresses, values, _in_target(row, first + step // STORE * STORE, walk, RAGGED)
            )
        else:
            tl.store(addresses, values, _in_target(row, first + step, walk, RAGGED))


@triton.jit
def _source_index(index: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tuple:
    """The input index that an output index shows, and whether it shows one."""
    shown = index == index
    if RULE == CONSTANT:
        index -= axis.before
        shown = (index >= 0) & (index < axis.length)
    elif RULE == REPLICATE:
        index = tl.minimum(tl.maximum(index - axis.before, 0), axis.length - 1)
    elif RULE != PLAIN:
        _, index = divide(index + axis.cycle.phase, axis.cycle.period)
        if RULE == MIRROR:
            index = tl.minimum(index, axis.cycle.turn - index)
        else:
            index -= tl.minimum(axis.before, 0)
    return index, shown


@Kernel
def pad_tiles(
    out: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    fill: tl.tensor,
    fill_bits: tl.int64,
    walk: tl.tuple,
    axes: tl.tuple,
    RULES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    JOINED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORE: tl.constexpr,
    OWN: tl.constexpr,
    RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    top, first = _place_tile(walk, ROWS, COLUMNS, len(axes) > COLUMN_AXES, LONG)
    row, column = _elements(top, first, walk, ROWS, COLUMNS, OWN)
    indices, exists = _target_indices(row, column, walk, axes, COLUMN_AXES, RAGGED)
    in_x = _origin(row, column)
    in_history = in_x
    for a in tl.static_range(len(axes)):
        index, shown = _source_index(indices[a], axes[a], RULES[a])
        own, in_reach = index, shown
        if a == JOINED:
            own = index - walk.history_length
            shown, in_reach = shown & (own >= 0), shown & (own < 0)
            earlier = own < 0
        in_x = _advance(in_x, own, axes[a].stride, shown, a >= COLUMN_AXES)
        in_history = _advance(in_history, index, axes[a].history_stride, in_reach, a >= COLUMN_AXES)

    element: tl.constexpr = out.dtype.element_ty
    if fill is None:
        word: tl.constexpr = tl.core.get_int_dtype(element.primitive_bitwidth, signed=True)
        other = fill_bits.to(word).to(element, bitcast=True)
    else:
        other = tl.load(fill)
    values = _load(x, in_x, exists, other, RUN)
    if history is not None:
        if RUN > 1:
            earlier = earlier[:, None]
        values = tl.where(earlier, _load(history, in_history, exists, other, RUN), values)
    _store(out, values, top, first, walk, ROWS, COLUMNS, STORE, OWN, RUN, RAGGED)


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
        total += _load(grad, cursor, exists, 0.0, RUN).to(total.dtype)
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
            shown = index == index if rule == PLAIN else index < end
            inner = _advance(cursor, index, axis.stride, shown, AXIS >= COLUMN_AXES)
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
    top, first = _place_tile(walk, ROWS, COLUMNS, len(axes) > COLUMN_AXES, LONG)
    row, column = _elements(top, first, walk, ROWS, COLUMNS, OWN)
    indices, exists = _target_indices(row, column, walk, axes, COLUMN_AXES, RAGGED)
    counts = _most_copies(tl.maximum(first, 0), first + COLUMNS - 1, axes, RULES, 0, COLUMN_AXES)
    counts += _most_copies(
        top, top + (ROWS - 1) * walk.spacing, axes, RULES, COLUMN_AXES, len(axes)
    )
    element: tl.constexpr = out.dtype.element_ty
    shape: tl.constexpr = (COLUMNS, RUN) if RUN > 1 else (ROWS * COLUMNS,)
    total = tl.zeros(shape, tl.float64 if element == tl.float64 else tl.float32)
    source, cursor = (grad, exists, indices, counts), _origin(row, column)
    last: tl.constexpr = len(axes) - 1
    # Most tiles touch no border of the outer axes, and can skip working out their copies.
    outer_copies = counts[last]
    for a in tl.static_range(BUSY_AXES, last):
        outer_copies = tl.maximum(outer_copies, counts[a])
    if outer_copies == 1:
        total = _add_copies(total, source, cursor, axes, last, BUSY_AXES, RULES, COLUMN_AXES, RUN)
    else:
        total = _add_copies(total, source, cursor, axes, last, last, RULES, COLUMN_AXES, RUN)
    _store(out, total.to(element), top, first, walk, ROWS, COLUMNS, STORE, OWN, RUN, RAGGED)
