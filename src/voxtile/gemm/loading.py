"""What the product kernels share: finding a matrix in a batch, and moving its tiles.

A view is (pointer, row stride, column stride). A span is a tile's extent on one axis:
(first index, lanes, mask, the mask for wide loads).
"""

import triton
import triton.language as tl

from voxtile.gemm.matrices import Layout
from voxtile.tiles import offset_at, store_finished, unravel

STRIDED, ROWS, COLUMNS, WIDE_ROWS, WIDE_COLUMNS, ONE_ROW, ONE_WIDE_ROW, ONE_COLUMN = (
    tl.constexpr(int(layout)) for layout in Layout
)


@triton.jit
def whole(count: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """`count` rounded down to whole loads. Triton must see this to widen them."""
    return count // VECTOR * VECTOR


@triton.jit
def batch_place(sample: tl.tensor, batch: tl.tuple, steps: tl.tuple) -> tl.tuple:
    return unravel(sample.to(steps[0][0].dtype), batch, 0, len(batch)), batch, steps


@triton.jit
def batch_offset(place: tl.tuple, TENSOR: tl.constexpr) -> tl.tensor:
    return offset_at(place[0], place[1], TENSOR)


@triton.jit
def open_matrix(
    tensor: tl.tensor, place: tl.tuple, TENSOR: tl.constexpr, LAYOUTS: tl.constexpr
) -> tl.tuple:
    """The view of the kernel's TENSORth matrix."""
    vector: tl.constexpr = 128 // tensor.dtype.element_ty.primitive_bitwidth
    offset = batch_offset(place, TENSOR)
    down, across = place[2][TENSOR]
    if LAYOUTS[TENSOR] == WIDE_ROWS or LAYOUTS[TENSOR] == ONE_WIDE_ROW:
        return tensor + whole(offset, vector), whole(down, vector), 1
    elif LAYOUTS[TENSOR] == WIDE_COLUMNS:
        return tensor + whole(offset, vector), 1, whole(across, vector)
    elif LAYOUTS[TENSOR] == ROWS:
        return tensor + offset, down, 1
    elif LAYOUTS[TENSOR] == COLUMNS:
        return tensor + offset, 1, across
    else:
        return tensor + offset, down, across


@triton.jit
def span(
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
    VECTOR: tl.constexpr,
    STEP: tl.constexpr = 1,
) -> tl.tuple:
    lanes = tl.arange(0, TILE) * STEP
    if MASKED:
        room = tl.minimum(end - first, TILE * STEP).to(tl.int32)
        return first, lanes, lanes < room, lanes < whole(room + VECTOR - 1, VECTOR)
    else:
        return first, lanes, lanes == lanes, lanes == lanes


@triton.jit
def _tile(view: tl.tuple, rows: tl.tuple, columns: tl.tuple, LAYOUT: tl.constexpr) -> tl.tuple:
    """The offset of a tile's corner, its elements' offsets from there, and their mask."""
    _, down, across = view
    corner = tl.cast(rows[0], tl.int64) * down + tl.cast(columns[0], tl.int64) * across
    row_mask = rows[3 if LAYOUT == WIDE_COLUMNS else 2][:, None]
    column_mask = columns[3 if LAYOUT == WIDE_ROWS or LAYOUT == ONE_WIDE_ROW else 2][None, :]
    if LAYOUT == ONE_ROW or LAYOUT == ONE_WIDE_ROW:
        return corner, columns[1][None, :] * across, column_mask
    elif LAYOUT == ONE_COLUMN:
        return corner, rows[1][:, None] * down, row_mask
    else:
        offsets = rows[1][:, None] * down + columns[1][None, :] * across
        return corner, offsets, row_mask & column_mask


@triton.jit
def load_tile(view: tl.tuple, rows: tl.tuple, columns: tl.tuple, LAYOUT: tl.constexpr) -> tl.tensor:
    """Zero outside the spans. A wide load runs on into the zeros that end a copy's line."""
    corner, offsets, mask = _tile(view, rows, columns, LAYOUT)
    return tl.load(view[0] + corner + offsets, mask, other=0)


@triton.jit
def plus(
    total: tl.tensor,
    addend: tl.tensor,
    place: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    TENSOR: tl.constexpr,
    LAYOUTS: tl.constexpr,
) -> tl.tensor:
    """`total` and a tile of the addend, if there is one."""
    if addend is not None:
        view = open_matrix(addend, place, TENSOR, LAYOUTS)
        total += load_tile(view, rows, columns, LAYOUTS[TENSOR]).to(total.dtype)
    return total


@triton.jit
def store_tile(
    view: tl.tuple,
    values: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    LAYOUT: tl.constexpr,
    residual: tl.tensor = None,
    RELU: tl.constexpr = False,
) -> None:
    """`residual` is for an output without a batch."""
    corner, offsets, mask = _tile(view, rows, columns, LAYOUT)
    if residual is not None:
        residual += corner
    store_finished(view[0] + corner, values, offsets, mask, residual, RELU)
