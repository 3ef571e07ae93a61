"""Run one product by the route that suits it. Plans are made once for each shape, and kept."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.gemm import costs, portable
from voxtile.gemm.configs import kernel_precision
from voxtile.gemm.copies import Operand, resized, widened
from voxtile.gemm.matrices import (
    Facts,
    Layout,
    Matrix,
    addressing,
    batch_of,
    facts,
    matrix,
    with_typical_rows,
)
from voxtile.gemm.routes import Library, Problem, Route, Tiled
from voxtile.runtime import device
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div

Plan = Callable[[Tensor, Tensor, Epilogue], Tensor]


class Call(NamedTuple):
    """All that a plan depends on."""

    chip: device.Chip
    dtype: torch.dtype
    precision: str
    a: Facts
    b: Facts
    bias: Facts
    relu: bool
    sparse: bool

    def problem(self) -> Problem:
        a, b, bias, itemsize = (
            matrix(self.a),
            matrix(self.b),
            matrix(self.bias),
            self.dtype.itemsize,
        )
        batch, vector = batch_of(a, b), VECTOR_BYTES // itemsize
        unfused_bias = bias is not None and (len(batch) > 0 or len(bias.shape) != 1)
        return Problem(
            *(self.chip, itemsize, self.precision, math.prod(batch)),
            sizes=(a.shape[-2], b.shape[-1], a.shape[-1]),
            a=a.layout(vector),
            b=b.layout(vector),
            a_starts_aligned=a.aligned,
            # cuBLASLt has a ReLU of its own, but does not promise to keep NaN.
            later_passes=unfused_bias + self.relu,
            sparse=self.sparse,
        )


def call_of(
    a: Tensor, b: Tensor, bias: Tensor | None, relu: bool, sparse: bool, dtype: torch.dtype
) -> Call | None:
    """None where the portable path serves."""
    chip = device.kernel_chip(a.device)
    if chip is None or dtype == torch.float64 or a.numel() == 0 or b.numel() == 0:
        return None
    known = facts(a, sparse), facts(b), facts(bias)
    return Call(chip, dtype, device.precision(chip, dtype), *known, relu, sparse)


def _by_pytorch(a: Tensor, b: Tensor, epilogue: Epilogue) -> Tensor:
    return portable.product(a, b, epilogue.bias, epilogue.relu)


def _on_aligned_copies(call: Call, problem: Problem) -> Plan:
    def operand(source: Matrix, layout: Layout, *shape: int) -> Operand:
        if layout.is_wide and source.shape[-2:] == shape:
            return Operand(source)
        return resized(source, call.dtype, layout.by_columns, *shape)

    (m, n, k), wanted = problem.aligned_sizes(), problem.sizes[:2]
    of_a, of_b = operand(matrix(call.a), problem.a, m, k), operand(matrix(call.b), problem.b, k, n)
    out = Matrix.dense(*batch_of(of_a.matrix, of_b.matrix), m, n)
    cropped = Operand(out) if (m, n) == wanted else resized(out, call.dtype, False, *wanted)
    bias_ends = zip(() if call.bias is None else call.bias[0][::-1], (n, m), strict=False)
    bias_amounts = [x for size, end in bias_ends for x in (0, end - size if size > 1 else 0)]

    def run(a: Tensor, b: Tensor, epilogue: Epilogue) -> Tensor:
        bias = epilogue.bias
        if bias is not None and any(bias_amounts):
            bias = F.pad(bias, bias_amounts)
        return cropped.of(portable.product(of_a.of(a), of_b.of(b), bias, epilogue.relu))

    return run


def _on_kernel(call: Call, problem: Problem, route: Tiled) -> Plan:
    from voxtile.gemm.product_kernel import product_tiles  # imports Triton

    def operand(source: Matrix, layout: Layout) -> Operand:
        return widened(source, call.dtype, layout) if layout.is_wide else Operand(source)

    (m, n, k), vector, addend = problem.sizes, problem.vector, matrix(call.bias)
    of_a, of_b = operand(matrix(call.a), route.a), operand(matrix(call.b), route.b)
    batch, dtype = batch_of(of_a.matrix, of_b.matrix), portable.result_dtype(call.dtype)
    places = addressing(
        batch, vector, (Matrix.dense(*batch, m, n), of_a.matrix, of_b.matrix), [addend]
    )
    padding, apart = route.padding(problem.sizes, vector), route.rows_apart(vector)
    variant = product_tiles.bind(
        *((n, k), places.batch, places.steps),
        **places.constants(padding),
        SKEW=int(route.skew),
        RELU=call.relu,
        PRECISION=kernel_precision(call.precision),
        num_warps=route.config.warps,
        num_stages=route.config.stages,
    )
    band_rows, band_programs = padding.tiles[0] * apart, problem.samples * padding.grid[1] * apart

    def run(a: Tensor, b: Tensor, epilogue: Epilogue) -> Tensor:
        rows = a.shape[-2]
        out = a.new_empty((*batch, rows, n), dtype=dtype)
        arguments = out, of_a.of(a), of_b.of(b), *epilogue[:-1], rows
        variant.launch(ceil_div(rows, band_rows) * band_programs, arguments)
        return out

    return run


def plan_route(call: Call, problem: Problem, route: Route) -> Plan:
    if not isinstance(route, Library):
        return _on_kernel(call, problem, route)
    return _on_aligned_copies(call, problem) if route.on_copies else _by_pytorch


@lru_cache(maxsize=1024)
def plan(call: Call) -> Plan:
    """It serves every call that has the same typical rows."""
    typical = call._replace(a=with_typical_rows(call.a, [call.b], [call.bias]))
    if typical != call:
        return plan(typical)
    problem = call.problem()
    return plan_route(call, problem, costs.choose(problem))


def runs_on_pytorch(call: Call | None) -> bool:
    return call is None or plan(call) is _by_pytorch


def product(a: Tensor, b: Tensor, epilogue: Epilogue, sparse: bool = False) -> Tensor:
    """The epilogue of a @ b, without gradients.

    `sparse` says that `a` is a sparse tensor's features. Only then may the epilogue have more
    than a bias and a ReLU, and its other parts are contiguous.
    """
    call = call_of(a, b, epilogue.bias, epilogue.relu, sparse, a.dtype)
    if call is not None:
        return plan(call)(a, b, epilogue)
    if epilogue.only_biases and (
        epilogue.bias is None or a.dtype in (epilogue.bias.dtype, torch.int8)
    ):
        return _by_pytorch(a, b, epilogue)
    return epilogue.overwrite(portable.unrounded_product(a, b)).to(a.dtype)


@lru_cache(maxsize=1024)
def _gain(call: Call) -> float:
    a, b = matrix(call.a), matrix(call.b)
    if len(b.shape) == 2 and a.strides == Matrix.dense(*a.shape).strides:
        rows = Matrix.dense(math.prod(a.shape[:-1]), a.shape[-1])
        call = call._replace(a=rows._replace(aligned=a.aligned))
    problem = call.problem()
    if problem.is_aligned or not problem.library_uses_tensor_cores:
        return 0
    return costs.estimate(problem, Library()) - costs.estimate(problem, costs.choose(problem))


def gain_from_aligning(a: Tensor, b: Tensor) -> float:
    """The microseconds by which we expect to beat PyTorch's a @ b, if misalignment slows that."""
    call = call_of(a, b, None, False, False, device.product_dtype(a))
    return 0 if call is None else _gain(call)
