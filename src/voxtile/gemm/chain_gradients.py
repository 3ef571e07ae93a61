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
    sources = a, b0, b1, matrix(grad_facts)
    operands = [chain.streamed(source) for source in sources]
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

    def run(*tensors: Tensor) -> Gradients:
        a, b0, b1, grad = (
            (x if x.copy is None or t.shape == source.shape else _streamed(chain, facts(t))).of(t)
            for x, source, t in zip(operands, sources, tensors, strict=False)
        )
        rows, rest = tensors[0].shape[-2], tensors[4:]
        grad_a = grad_b0 = grad_b1 = row_sums = column_sums = None
        if for_rows is not None:
            grad_a, _, row_sums = map(_total, for_rows(rows, a, b0, b1, grad, *rest))
        if for_columns is not None:
            grad_b0, grad_b1, column_sums = map(_total, for_columns(rows, b0, a, grad, b1, *rest))
            grad_b0, column_sums = (t if t is None else t.mT for t in (grad_b0, column_sums))
        return [grad_a, grad_b0, grad_b1, *(column_sums if x else row_sums for x in down)]

    return run


@lru_cache(maxsize=1024)
def _streamed(chain: Chain, exact: Facts) -> Operand:
    """A copy is for one exact size, where a plan is for all that have its typical rows."""
    return chain.streamed(matrix(exact))


def _total(parts: Tensor | None) -> Tensor | None:
    if parts is None:
        return None
    return parts.squeeze(-3) if parts.shape[-3] == 1 else parts.sum(-3)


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
