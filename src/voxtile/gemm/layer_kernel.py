"""The gradients of a weight and a bias over a sparse tensor's rows, in one pass.

cuBLAS picks a kernel anew for each row count, which takes the host longer than the product.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.runtime.indexing import ceil_div, tile_side
from voxtile.runtime.launch import Kernel, Variant

STEP_ROWS, LEAST_STEPS = 64, 4  # the steps that repay a part's sums
WIDEST_TILE = 128
ADDED_PARTS, ADDED_ELEMENTS = 64, 32


@Kernel
def sum_row_products(
    grad: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    partials: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A row of `partials` is a part of grad.T @ rows, and then of the sums of grad's columns."""
    ACROSS: tl.constexpr = (INPUTS + INPUT_TILE - 1) // INPUT_TILE
    BLOCKS: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE * ACROSS
    part, block = tl.program_id(0).to(tl.int64) // BLOCKS, tl.program_id(0) % BLOCKS
    outputs = block // ACROSS * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    inputs = block % ACROSS * INPUT_TILE + tl.arange(0, INPUT_TILE)
    is_output = tiles.within(outputs, OUTPUTS, OUTPUT_TILE)
    is_input = tiles.within(inputs, INPUTS, INPUT_TILE)
    total = tl.zeros((OUTPUT_TILE, INPUT_TILE), tl.float32)
    sums = tl.zeros((OUTPUT_TILE, 16), tl.float32)  # a product with ones keeps the loop pipelined
    ones = tl.full((STEP, 16), 1, tl.float32).to(grad.dtype.element_ty)
    for first in range(part * STEP, count, tl.num_programs(0) // BLOCKS * STEP):
        row = (first + tl.arange(0, STEP).to(tl.int64))[:, None]
        left = tl.load(grad + row * OUTPUTS + outputs, (row < count) & is_output, other=0.0)
        right = tl.load(rows + row * INPUTS + inputs, (row < count) & is_input, other=0.0)
        total = tl.dot(left.T, right, total, PRECISION)
        if BIAS:
            sums = tl.dot(left.T, ones, sums, PRECISION)
    partials += part * (OUTPUTS * (INPUTS + 1))
    tl.store(partials + outputs[:, None] * INPUTS + inputs, total, is_output[:, None] & is_input)
    if BIAS:
        first_column = tl.sum(tl.where(tl.arange(0, 16) == 0, sums, 0), 1)
        tl.store(
            partials + OUTPUTS * INPUTS + outputs, first_column, is_output & (block % ACROSS == 0)
        )


@Kernel
def add_row_products(
    partials: tl.tensor,
    parts: tl.int32,
    for_weight: tl.tensor,
    for_bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TURNED: tl.constexpr,
    PARTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    WEIGHTS: tl.constexpr = OUTPUTS * INPUTS
    element = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    real = element < (WEIGHTS if for_bias is None else WEIGHTS + OUTPUTS)
    totals = tl.zeros((PARTS, ELEMENTS), tl.float32)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS))[:, None]
        totals += tl.load(partials + part * (WEIGHTS + OUTPUTS) + element, (part < parts) & real, 0)
    total = tl.sum(totals, 0)
    place = element % INPUTS * OUTPUTS + element // INPUTS if TURNED else element
    tl.store(for_weight + place, total, element < WEIGHTS)
    if for_bias is not None:
        tl.store(for_bias + (element - WEIGHTS), total, real & (element >= WEIGHTS))


class _Plan(NamedTuple):
    multiply: Variant
    blocks: int  # programs for each part
    waves: int  # programs for each multiprocessor
    add: Variant


@cache
def _plan(outputs: int, inputs: int, has_bias: bool, turned: bool) -> _Plan:
    tall, wide = (tile_side(n, WIDEST_TILE) for n in (outputs, inputs))
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs}
    multiply = sum_row_products.bind(
        **sizes,
        STEP=STEP_ROWS,
        OUTPUT_TILE=tall,
        INPUT_TILE=wide,
        BIAS=has_bias,
        PRECISION="ieee",
        num_warps=8 if tall * wide == WIDEST_TILE**2 else 4,
        num_stages=4,
    )
    add = add_row_products.bind(**sizes, TURNED=turned, PARTS=ADDED_PARTS, ELEMENTS=ADDED_ELEMENTS)
    blocks = ceil_div(outputs, tall) * ceil_div(inputs, wide)
    return _Plan(multiply, blocks, min(2 * WIDEST_TILE // (tall + wide), 4), add)


def launch(
    grad: Tensor,
    rows: Tensor,
    for_weight: Tensor,
    for_bias: Tensor | None,
    turned: bool,
    multiprocessors: int,
) -> None:
    """`for_weight` is contiguous, and holds [outputs, inputs] or, if `turned`, its transpose."""
    (count, outputs), inputs = grad.shape, rows.shape[1]
    plan, size = _plan(outputs, inputs, for_bias is not None, turned), outputs * (inputs + 1)
    most = multiprocessors * plan.waves // plan.blocks
    parts = max(min(count // (STEP_ROWS * LEAST_STEPS), most), 1)
    partials = grad.new_empty(parts, size, dtype=torch.float32)
    plan.multiply.launch(
        parts * plan.blocks, (grad.contiguous(), rows.contiguous(), count, partials)
    )
    plan.add.launch(ceil_div(size, ADDED_ELEMENTS), (partials, parts, for_weight, for_bias))
