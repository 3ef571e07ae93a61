"""Two products in one kernel, and their gradients. The [M, N] matrix never leaves the chip."""

import triton
import triton.language as tl

from voxtile.gemm.loading import (
    ROWS,
    batch_place,
    load_tile,
    open_matrix,
    plus,
    span,
    store_tile,
)
from voxtile.runtime.launch import Kernel
from voxtile.tiles import relu, relu_gradient

# Each matrix's place in LAYOUTS, and each size's in TILES and MASKS.
OUT, A, B0, B1, GRAD, FOR_GRAD, SUMS, FIRST, SECOND, LAST = (tl.constexpr(i) for i in range(10))
M, N, K, O = (tl.constexpr(axis) for axis in range(4))  # noqa: E741


@triton.jit
def _hidden(
    of_a: tl.tensor,
    of_b0: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    place: tl.tuple,
    rows: tl.tuple,
    middle: tl.tuple,
    LAYOUTS: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A tile of the intermediate, rounded as a product of its own would round it."""
    hidden = tl.dot(of_a, of_b0, input_precision=PRECISION)
    hidden = plus(hidden, first, place, rows, middle, FIRST, LAYOUTS)
    hidden = plus(hidden, second, place, rows, middle, SECOND, LAYOUTS)
    if RELU:
        hidden = relu(hidden)
    # Masked loads are not enough: an infinity in A times their zeros is NaN.
    return tl.where(middle[2][None, :], hidden, 0).to(of_a.dtype)


@triton.jit
def _band(
    m: tl.tensor,
    batch: tl.tuple,
    steps: tl.tuple,
    TILE: tl.constexpr,
    MASKED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """This program's sample, its place in the batch, and its rows."""
    down = tl.cdiv(m, TILE).to(tl.int32)
    sample, top = tl.program_id(0) // down, (tl.program_id(0) % down).to(tl.int64) * TILE
    return sample, batch_place(sample, batch, steps), span(top, m, TILE, MASKED, VECTOR)


@Kernel
def chain_tiles(
    out: tl.tensor,
    a: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    last: tl.tensor,
    m: tl.int64,
    sizes: tl.tuple,
    batch: tl.tuple,
    steps: tl.tuple,
    LAYOUTS: tl.constexpr,
    TILES: tl.constexpr,
    MASKS: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """relu(a @ b0 + first + second) @ b1 + last. One tile spans all of K, and one all of O."""
    V: tl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    n, k, o = sizes
    _, place, rows = _band(m, batch, steps, TILES[M], MASKS[M], V)
    depth, columns = span(0, k, TILES[K], MASKS[K], V), span(0, o, TILES[O], MASKS[O], V)
    of_a = load_tile(open_matrix(a, place, A, LAYOUTS), rows, depth, LAYOUTS[A])
    inner, outer = open_matrix(b0, place, B0, LAYOUTS), open_matrix(b1, place, B1, LAYOUTS)
    total = tl.full((TILES[M], TILES[O]), 0, tl.float32)
    for step in range(tl.cdiv(n, TILES[N])):
        middle = span(step * TILES[N], n, TILES[N], MASKS[N], V)
        of_b0 = load_tile(inner, depth, middle, LAYOUTS[B0])
        hidden = _hidden(of_a, of_b0, first, second, place, rows, middle, LAYOUTS, RELU, PRECISION)
        total = tl.dot(hidden, load_tile(outer, middle, columns, LAYOUTS[B1]), total, PRECISION)
    total = plus(total, last, place, rows, columns, LAST, LAYOUTS)
    store_tile(open_matrix(out, place, OUT, LAYOUTS), total, rows, columns, LAYOUTS[OUT])


@Kernel
def chain_gradient_tiles(
    for_a: tl.tensor,
    for_grad: tl.tensor,
    row_sums: tl.tensor,
    a: tl.tensor,
    b0: tl.tensor,
    b1: tl.tensor,
    grad: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    m: tl.int64,
    sizes: tl.tuple,
    batch: tl.tuple,
    steps: tl.tuple,
    LAYOUTS: tl.constexpr,
    TILES: tl.constexpr,
    MASKS: tl.constexpr,
    RELU: tl.constexpr,
    PRECISION: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    """Recompute the intermediate H, and its gradient D from grad @ b1. Here b1 is [O, N].

    Gives for_a = D @ b0.T, for_grad = H @ b1.T and the sums of D's rows. On the transposed chain,
    the first two are the weights' gradients. The last batch axis deals N's tiles to `parts` sums.
    """
    V: tl.constexpr = 128 // a.dtype.element_ty.primitive_bitwidth
    n, k, o, parts = sizes
    sample, place, rows = _band(m, batch, steps, TILES[M], MASKS[M], V)
    depth, columns = span(0, k, TILES[K], MASKS[K], V), span(0, o, TILES[O], MASKS[O], V)
    of_a = load_tile(open_matrix(a, place, A, LAYOUTS), rows, depth, LAYOUTS[A])
    of_grad = load_tile(open_matrix(grad, place, GRAD, LAYOUTS), rows, columns, LAYOUTS[GRAD])
    inner, outer = open_matrix(b0, place, B0, LAYOUTS), open_matrix(b1, place, B1, LAYOUTS)
    total_a = tl.full((TILES[M], TILES[K]), 0, tl.float32)
    total_grad = tl.full((TILES[M], TILES[O]), 0, tl.float32)
    sums = tl.full((TILES[M],), 0, tl.float32)
    for step in range(sample % parts, tl.cdiv(n, TILES[N]), parts):
        middle = span(step * TILES[N], n, TILES[N], MASKS[N], V)
        of_b0 = load_tile(inner, depth, middle, LAYOUTS[B0])
        of_b1 = load_tile(outer, columns, middle, LAYOUTS[B1])
        hidden = _hidden(of_a, of_b0, first, second, place, rows, middle, LAYOUTS, RELU, PRECISION)
        back = tl.dot(of_grad, of_b1, input_precision=PRECISION)
        if RELU:
            back = relu_gradient(back, hidden)
        else:
            back = tl.where(middle[2][None, :], back, 0)
        total_a = tl.dot(back.to(of_a.dtype), of_b0.T, total_a, PRECISION)
        if for_grad is not None:
            total_grad = tl.dot(hidden, of_b1.T, total_grad, PRECISION)
        if row_sums is not None:
            sums += tl.sum(back, 1)
    store_tile(open_matrix(for_a, place, OUT, LAYOUTS), total_a, rows, depth, LAYOUTS[OUT])
    if for_grad is not None:
        view = open_matrix(for_grad, place, FOR_GRAD, LAYOUTS)
        store_tile(view, total_grad, rows, columns, LAYOUTS[FOR_GRAD])
    if row_sums is not None:
        view = open_matrix(row_sums, place, SUMS, LAYOUTS)
        store_tile(view, sums[:, None], rows, span(0, 1, 1, False, 1), ROWS)
