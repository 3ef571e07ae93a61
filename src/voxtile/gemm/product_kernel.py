"""The kernel for one product.

Rows of odd length do not start on whole loads, but every Vth row is off by the same amount, where
a load holds V elements. A skewed tile takes such rows, and shifts along them until it is aligned.
"""

import triton
import triton.language as tl

from voxtile.gemm.configs import Skew
from voxtile.gemm.loading import (
    ROWS,
    WIDE_ROWS,
    batch_offset,
    batch_place,
    load_tile,
    open_matrix,
    plus,
    span,
    store_tile,
    whole,
)
from voxtile.runtime.launch import Kernel
from voxtile.tiles import finish

# Each matrix's place in LAYOUTS, and each size's in TILES and MASKS.
OUT, A, B, ADDEND = (tl.constexpr(place) for place in range(4))
M, N, K = (tl.constexpr(axis) for axis in range(3))
NO_SKEW, SKEW_A, SKEW_OUT = (tl.constexpr(int(skew)) for skew in Skew)
GROUP = tl.constexpr(8)  # rows of tiles that run together, and share B in the cache


@triton.jit
def _tile_order(down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """This program's sample, and its tile's row and column."""
    sample, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top, inside = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
    height = tl.minimum(down - top, GROUP)
    return sample, top + inside % height, inside // height


@triton.jit
def _from_zero(span: tl.tuple) -> tl.tuple:
    """The span for a view that already points at its start."""
    return 0, span[1], span[2], span[3]


@Kernel
def product_tiles(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    addend: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    m: tl.int64,
    sizes: tl.tuple,
    batch: tl.tuple,
    steps: tl.tuple,
    LAYOUTS: tl.constexpr,
    TILES: tl.constexpr,
    MASKS: tl.constexpr,
    SKEW: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    V: tl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    APART: tl.constexpr = 1 if SKEW == NO_SKEW else V
    n, k = sizes
    down = tl.cdiv(m, TILES[M] * APART).to(tl.int32) * APART
    across = tl.cdiv(n + (V - 1 if SKEW == SKEW_OUT else 0), TILES[N]).to(tl.int32)
    sample, tile_row, tile_column = _tile_order(down, across)
    place = batch_place(sample, batch, steps)
    of_a, of_b = open_matrix(a, place, A, LAYOUTS), open_matrix(b, place, B, LAYOUTS)
    top = (tile_row // APART).to(tl.int64) * (TILES[M] * APART) + tile_row % APART
    rows = span(top, m, TILES[M], MASKS[M], V, APART)
    left = tile_column.to(n.dtype) * TILES[N]
    if SKEW == SKEW_OUT:
        left -= ((batch_offset(place, OUT) + top * n) & V - 1).to(n.dtype)
    columns = span(left, n, TILES[N], MASKS[N], V)
    if SKEW == SKEW_OUT:
        real = columns[2] & (columns[1] >= -left)
        columns = left, columns[1], real, real

    total = tl.full((TILES[M], TILES[N]), 0, tl.int32 if V == 16 else tl.float32)
    a_rows = rows
    if SKEW == SKEW_A:
        # One short product takes what lies before the rows' first whole load and after their last.
        start = batch_offset(place, A) + top * of_a[1]
        head = (-start & V - 1).to(k.dtype)
        body = whole(tl.maximum(k - head, 0), V)
        lanes = tl.arange(0, 16).to(tl.int64)
        lanes += tl.where(lanes < head, 0, body)
        ends = 0, lanes, lanes < k, lanes < k
        a_ends, b_ends = (
            load_tile(of_a, rows, ends, ROWS),
            load_tile(of_b, ends, columns, LAYOUTS[B]),
        )
        total = tl.dot(a_ends, b_ends, total, PRECISION)
        of_a, a_rows = (a + whole(start + V - 1, V), of_a[1], 1), _from_zero(rows)
        of_b, k = (of_b[0] + head * of_b[1], of_b[1], of_b[2]), body
    for step in range(tl.cdiv(k, TILES[K])):
        depth = span(step * TILES[K], k, TILES[K], MASKS[K], V)
        a_tile = load_tile(of_a, a_rows, depth, WIDE_ROWS if SKEW == SKEW_A else LAYOUTS[A])
        b_tile = load_tile(of_b, depth, columns, LAYOUTS[B])
        total = tl.dot(a_tile, b_tile, total, PRECISION, out_dtype=total.dtype)

    total = plus(total, addend, place, rows, columns, ADDEND, LAYOUTS)
    target = open_matrix(out, place, OUT, LAYOUTS)
    if SKEW == SKEW_OUT and (left >= 0) & (left + TILES[N] <= n):
        corner = out + whole(batch_offset(place, OUT) + top * n + left, V)
        full = span(0, n, TILES[N], False, V)
        store_tile((corner, n, 1), total, _from_zero(rows), full, WIDE_ROWS, RELU=RELU)
    else:
        column = columns[0] + columns[1]
        total = finish(total, column, columns[2], None, scale, shift, mean, variance, eps)
        store_tile(target, total, rows, columns, LAYOUTS[OUT], residual, RELU)
