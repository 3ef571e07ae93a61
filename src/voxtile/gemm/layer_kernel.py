"""The gradients of a weight and a bias over a sparse tensor's rows, in one pass.

cuBLAS picks a kernel anew for each row count, which takes the host longer than the product.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from voxtile import tiles
from voxtile.gemm.parts_kernel import finish_sums
from voxtile.runtime.indexing import ceil_div, tile_side
from voxtile.runtime.launch import Kernel, Variant

STEP_ROWS, LEAST_STEPS = 64, 4  # the steps that repay a part's sums
WIDEST_TILE = 128


@Kernel
def sum_row_products(
    grad: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Parts of grad.T @ rows, and of the sums of grad's columns."""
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
        if bias_parts is not None:
            sums = tl.dot(left.T, ones, sums, PRECISION)
    lines = part * OUTPUTS + outputs
    tl.store(weight_parts + lines[:, None] * INPUTS + inputs, total, is_output[:, None] & is_input)
    if bias_parts is not None:
        first_column = tl.sum(tl.where(tl.arange(0, 16) == 0, sums, 0), 1)
        tl.store(bias_parts + lines, first_column, is_output & (block % ACROSS == 0))


class _Plan(NamedTuple):
    multiply: Variant
    blocks: int  # programs for each part
    waves: int  # programs for each multiprocessor


@cache
def _plan(outputs: int, inputs: int) -> _Plan:
    tall, wide = (tile_side(n, WIDEST_TILE) for n in (outputs, inputs))
    multiply = sum_row_products.bind(
        OUTPUTS=outputs,
        INPUTS=inputs,
        STEP=STEP_ROWS,
        OUTPUT_TILE=tall,
        INPUT_TILE=wide,
        PRECISION="ieee",
        num_warps=8 if tall * wide == WIDEST_TILE**2 else 4,
        num_stages=4,
    )
    blocks = ceil_div(outputs, tall) * ceil_div(inputs, wide)
    return _Plan(multiply, blocks, min(2 * WIDEST_TILE // (tall + wide), 4))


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
    plan = _plan(outputs, inputs)
    most = multiprocessors * plan.waves // plan.blocks
    parts = max(min(count // (STEP_ROWS * LEAST_STEPS), most), 1)
    weight_parts = grad.new_empty(parts, outputs, inputs, dtype=torch.float32)
    bias_parts = None if for_bias is None else weight_parts.new_empty(parts, outputs)
    arguments = grad.contiguous(), rows.contiguous(), count, weight_parts, bias_parts
    plan.multiply.launch(parts * plan.blocks, arguments)
    finish_sums((weight_parts, for_weight), (None, None), (bias_parts, for_bias), (turned, False))
