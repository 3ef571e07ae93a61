"""A chain's gradients from two launches of one kernel, with no [M, N] tensor in memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from voxtile.gemm.chain import Chain, chain_of
from voxtile.gemm.configs import ChainConfig, gradient_config
from voxtile.gemm.copies import Operand
from voxtile.gemm.matrices import (
    Facts,
    Matrix,
    Shape,
    addressing,
    batch_of,
    facts,
    lies_by_columns,
    matrix,
    with_typical_rows,
)
from voxtile.gemm.tile_padding import TilePadding
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div

if TYPE_CHECKING:
    from voxtile.runtime.launch import Variant

Gradients = list[Tensor | None]  # of a, b0, b1, and the first and second addend
LEAST_STEPS_IN_A_PART = 4


def _with_parts(source: Matrix | None) -> Matrix | None:
    """With one more batch axis, along which it repeats."""
    if source is None or len(source.shape) <= 2:
        return source
    shape, strides = source.shape, source.strides
    return Matrix((*shape[:-2], 1, *shape[-2:]), (*strides[:-2], 0, *strides[-2:]), source.aligned)


def _sweep(
    chain: Chain,
    config: ChainConfig,
    batch: Shape,
    padding: TilePadding,
    inputs: list[Matrix | None],
    *,
    for_weights: bool,
    sums: bool,
    repeated: bool,
) -> Callable[..., list[Tensor | None]]:
    """One launch. `inputs` are a, b0, b1.T, grad and two addends, as the kernel is to see them.

    Its results have the batch's axes, then one for the parts of a split sum, then their own.
    """
    from voxtile.gemm.chain_kernel import chain_gradient_tiles  # imports Triton

    (m, n, k, o), bands = padding.sizes, math.prod(batch) * padding.grid[0]
    most = ceil_div(n, config.middle * LEAST_STEPS_IN_A_PART) if for_weights else 1
    parts = min(max(chain.chip.multiprocessors * config.waves // bands, 1), most)
    dtype = torch.float32 if repeated or parts > 1 else chain.dtype
    wanted = (k, dtype, True), (o, dtype, for_weights), (1, torch.float32, sums)
    for_a, for_grad, row_sums = (
        Matrix.dense(*batch, parts, m, width) if needed else None for width, _, needed in wanted
    )
    *operands, first, second = map(_with_parts, inputs)
    whole, vector = (for_a, *operands, for_grad, row_sums), VECTOR_BYTES // chain.dtype.itemsize
    places = addressing((*batch, parts), vector, whole, (first, second))
    constants = places.constants(padding) | chain.constants(config)

    @lru_cache(maxsize=1)
    def variant(n: int) -> "Variant":
        return chain_gradient_tiles.bind((n, k, o, parts), places.batch, places.steps, **constants)

    def run(rows: int, *tensors: Tensor) -> list[Tensor | None]:
        height, length = (m, rows) if for_weights else (rows, n)
        results = [
            tensors[0].new_empty((*batch, parts, height, width), dtype=dtype) if needed else None
            for width, dtype, needed in wanted
        ]
        programs = math.prod(batch) * ceil_div(height, config.rows) * parts
        variant(length).launch(programs, (*results, *tensors, height))
        return results

    return run


@lru_cache(maxsize=1024)
def plan(
    chain: Chain, grad_facts: Facts, needs: tuple[bool, ...], sparse: bool
) -> Callable[..., Gradients] | None:
    (m, n, k, o), widths = chain.sizes(), chain.widths()
    by_rows, by_columns = (
        gradient_config(chain.chip, chain.dtype.itemsize, *widths, for_weights)
        for for_weights in (False, True)
    )
    if by_rows is None or by_columns is None or not (sparse or chain.fusion()):
        return None
    a, b0, b1, *addends = chain.matrices()
    # An addend of one row gets the sums of the intermediate's columns, and one column likewise.
    shapes = [
        (1, 1, *x.shape)[-2:] if need else None for x, need in zip(addends, needs[3:], strict=True)
    ]
    if any(shape is not None and 1 not in shape for shape in shapes):
        return None
    down = [shape is not None and shape[0] == 1 for shape in shapes]
    across = [shape is not None and shape[0] > 1 for shape in shapes]

    batch = batch_of(a, b0, b1)
    operands = [chain.streamed(source) for source in (a, b0, b1, matrix(grad_facts))]
    of_a, of_b0, of_b1, of_grad = (operand.matrix for operand in operands)
    shared = [math.prod(x.shape[:-2]) < math.prod(batch) for x in (a, b0, b1)]

    def padding(config: ChainConfig, sizes: Shape, counted: str) -> TilePadding:
        tiles = config.rows, config.middle, *widths
        return TilePadding(sizes, tiles, TilePadding(sizes, tiles).pad + counted * sparse)

    for_rows = for_columns = None
    if needs[0] or any(across):
        for_rows = _sweep(
            *(chain, by_rows, batch, padding(by_rows, (m, n, k, o), "M")),
            [of_a, of_b0, of_b1.transposed(), of_grad, *addends],
            for_weights=False,
            sums=any(across),
            repeated=shared[0],
        )
    if needs[1] or needs[2] or any(down):
        turned = [x and x.transposed() for x in (of_b0, of_a, of_grad, *addends)]
        for_columns = _sweep(
            *(chain, by_columns, batch, padding(by_columns, (n, m, k, o), "N")),
            [*turned[:3], of_b1, *turned[3:]],
            for_weights=True,
            sums=any(down),
            repeated=sparse or shared[1] or shared[2],
        )

    biases = [x for x, is_down in zip(addends, down, strict=True) if is_down]
    total_columns = _batched_totals if batch else _finished_totals(chain, b0, b1, biases)

    def run(*tensors: Tensor) -> Gradients:
        a, b0, b1, grad = map(Operand.of, operands, tensors)
        rows, rest = tensors[0].shape[-2], tensors[4:]
        grad_a = grad_b0 = grad_b1 = row_sums = column_sums = None
        if for_rows is not None:
            grad_a, _, row_sums = map(_total, for_rows(rows, a, b0, b1, grad, *rest))
        if for_columns is not None:
            grad_b0, grad_b1, column_sums = total_columns(
                *for_columns(rows, b0, a, grad, b1, *rest)
            )
        return [grad_a, grad_b0, grad_b1, *(column_sums if x else row_sums for x in down)]

    return run


def _total(parts: Tensor | None) -> Tensor | None:
    if parts is None:
        return None
    return parts.squeeze(-3) if parts.shape[-3] == 1 else parts.sum(-3)


def _batched_totals(*parts: Tensor | None) -> Gradients:
    for_b0, for_b1, sums = map(_total, parts)
    return [for_b0 if for_b0 is None else for_b0.mT, for_b1, sums if sums is None else sums.mT]


def _finished_totals(
    chain: Chain, b0: Matrix, b1: Matrix, biases: list[Matrix]
) -> Callable[..., Gradients]:
    """As `_batched_totals` with no batch, and already of the inputs' dtype and order."""
    from voxtile.gemm.parts_kernel import finish_sums  # imports Triton

    n, turned = b1.shape[0], (not lies_by_columns(b0.strides), lies_by_columns(b1.strides))
    dense = [Matrix.ordered(x.shape, lies_by_columns(x.strides))[:2] for x in (b0, b1)]
    # Any other addend takes a further sum, before which nothing may be rounded.
    is_final = all(bias.shape == (n,) for bias in biases)
    sums_shape, sums_dtype = ((n,), chain.dtype) if is_final else ((1, n), torch.float32)

    def run(of_b0: Tensor, of_b1: Tensor, of_sums: Tensor | None) -> Gradients:
        for_b0, for_b1 = (of_b0.new_empty_strided(*each, dtype=chain.dtype) for each in dense)
        sums = None if of_sums is None else of_sums.new_empty(sums_shape, dtype=sums_dtype)
        finish_sums((of_b0, for_b0), (of_b1, for_b1), (of_sums, sums), turned)
        return [for_b0, for_b1, sums]

    return run


def fused_gradients(
    grad: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    relu: bool,
    sparse: bool,
    needs: tuple[bool, ...],
) -> Gradients | None:
    """Before any sum over broadcast axes, or None where the kernel does not serve."""
    chain = chain_of(*inputs, relu=relu, any_rows=False)
    if chain is None:
        return None
    typical, exact_grad = chain.typical(), facts(grad)
    typical_grad = with_typical_rows(exact_grad, [], [])
    is_shared = typical != chain and typical_grad != exact_grad
    run = plan(*((typical, typical_grad) if is_shared else (chain, exact_grad)), needs, sparse)
    return run(*inputs[:3], grad, *inputs[3:]) if run else None
