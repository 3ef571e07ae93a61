"""What both padding kernels do: walk a dense target tile by tile, gather, and store.

A tile is a 1-D tensor, because Triton's versions lay out scattered 2-D loads differently. The
compiler still sees that a thread's rows share their columns, as long as the two are kept apart.
Where each column is a vector of RUN elements, those take a second axis.
"""

import triton
import triton.language as tl

from voxtile.padding.geometry import Rule
from voxtile.tiles import divide, unravel

PLAIN, CONSTANT, REPLICATE, MIRROR, CIRCULAR = (tl.constexpr(int(rule)) for rule in Rule)


@triton.jit
def everywhere(indices: tl.tensor) -> tl.tensor:
    """A mask of their shape that is true throughout, and folds away."""
    return indices == indices


@triton.jit
def place_tile(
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
def tile_elements(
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
        return everywhere(column)


@triton.jit
def target_indices(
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
def origin(row: tl.tensor, column: tl.tensor) -> tl.tuple:
    """A cursor: the offset and the mask that the row axes give, then those of the column axes."""
    return row.to(tl.int64) * 0, everywhere(row), column * 0, everywhere(column)


@triton.jit
def advance(
    cursor: tl.tuple, index: tl.tensor, stride: tl.tensor, mask: tl.tensor, ON_ROWS: tl.constexpr
) -> tl.tuple:
    row_offset, row_mask, column_offset, column_mask = cursor
    if ON_ROWS:
        return row_offset + index.to(tl.int64) * stride, row_mask & mask, column_offset, column_mask
    else:
        return row_offset, row_mask, column_offset + index * stride, column_mask & mask


@triton.jit
def load_at(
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
def store_tile(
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
