"""The public products. They check their arguments, and bring them to the operators' form."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.gemm import checks, portable
from voxtile.gemm.chain import fused_plan
from voxtile.gemm.chain_operator import CHAIN
from voxtile.gemm.matmul_operator import MATMUL
from voxtile.gemm.matrices import typical_rows
from voxtile.gemm.product import call_of, plan, runs_on_pytorch
from voxtile.gemm.repeats import Run, run_prepared
from voxtile.runtime import device
from voxtile.runtime.operator import is_plain, is_watched

Activation = Literal["relu"] | None
Names = tuple[str, ...]  # by which the user knows the operands
# With fewer multiplications, no route is worth the host time that it takes to find one.
LEAST_WORK = 2**22
# A backward pass in Python costs the host about 300 us on an H100. PyTorch's three products take
# less up to this many times that work, if their tensors also have few elements.
TRAINING_FACTOR, FEW_ELEMENTS = 256, 2**24


def _folds(a: Tensor, weights: Sequence[Tensor], addends: Sequence[Tensor | None]) -> bool:
    """Whether the batch can join the rows, which makes one large product out of many."""
    return (
        a.ndim > 2
        and all(weight.ndim == 2 for weight in weights)
        and all(addend is None or addend.ndim < 2 for addend in addends)
        and a.is_contiguous()
    )


def _is_left_to_pytorch(
    a: Tensor, b: Tensor, bias: Tensor | None, relu: bool, sparse: bool
) -> bool:
    """Whether our kernels would save less than their plans and gradients cost the host."""
    if device.kernel_chip(a.device) is None:
        return True
    if sparse or a.dtype == torch.int8:
        return False
    rows, depth = typical_rows(a.shape[-2]), a.shape[-1]
    size = a.shape[:-2].numel() * rows * depth
    work = max(size * b.shape[-1], rows * b.numel())
    elements = size + b.numel() + work // max(depth, 1)
    is_short = work < TRAINING_FACTOR * LEAST_WORK and elements < FEW_ELEMENTS
    trains = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if work < LEAST_WORK or (is_short and trains):
        return True
    gradients_may_gain = a.itemsize == 2 and (depth | b.shape[-1]) % 8
    if gradients_may_gain or not all(t is None or is_plain(t) for t in (a, b, bias)):
        return False
    return runs_on_pytorch(call_of(a, b, bias, relu, sparse, a.dtype))


def _product_like(a: Tensor, b: Tensor, bias: Tensor | None, relu: bool, sparse: bool) -> Run:
    """The quickest way to multiply matrices like these."""
    if not is_watched() and _is_left_to_pytorch(a, b, bias, relu, sparse):
        return lambda a, b, bias: portable.product(a, b, bias, relu)
    if MATMUL.runs_directly(a, b, bias) and (call := call_of(a, b, bias, relu, sparse, a.dtype)):
        planned = plan(call)
        return lambda a, b, bias: planned(a, b, Epilogue(bias, relu=relu))
    return lambda a, b, bias: MATMUL(a, b, bias, relu, sparse)


def _as_matrices(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    if b.ndim == 1:
        b, bias = b[:, None], bias if bias is None else bias[..., None]
    if a.ndim == 1:
        a, bias = a[None], bias if bias is None or bias.ndim < 2 else bias[..., None, :]
    return a.flatten(0, -2) if _folds(a, [b], [bias]) else a, b, bias


def _prepare_product(tensors: tuple[Any, ...], sparse: bool, relu: bool, names: Names) -> Run:
    (a, b, bias), (left, right) = tensors, names
    shape = checks.product_shape(left, a, right, b)
    if bias is not None:
        checks.check_addend("bias", bias, left, a, shape[-1:] if sparse else shape)
    if a.ndim > 1 and b.ndim > 1 and not _folds(a, [b], [bias]):
        return _product_like(a, b, bias, relu, sparse)
    run = _product_like(*_as_matrices(a, b, bias), relu, sparse)
    return lambda a, b, bias: run(*_as_matrices(a, b, bias)).view(shape)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: Activation,
    sparse: bool,
    names: Names = ("a", "b"),
) -> Tensor:
    """`matmul`. If `a` holds a sparse tensor's rows, no compile depends on their number."""
    operands, addends = checks.as_multiplied(a, b), checks.as_multiplied(bias)
    return run_prepared(
        _prepare_product, operands, addends, sparse, checks.is_relu(activation), names
    )


def matmul(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: Activation = None
) -> Tensor:
    """activation(a @ b + bias), contiguous, with the shapes and broadcasting of `torch.matmul`.

    `bias` broadcasts to the result. int8 operands give int32.
    """
    return multiply(a, b, bias, activation, False)


def _check_chain(tensors: tuple[Any, ...], sparse: bool, names: Names) -> tuple[int, ...]:
    """The result's shape."""
    (a, b0, b1, add1, *add0), (left, inner, right) = tensors, names
    middle = checks.product_shape(left, a, inner, b0)
    shape = checks.product_shape(f"{left} @ {inner}", a, right, b1, middle)
    if a.dtype == torch.int8:
        raise TypeError(
            "matmul_chain takes floats, since its intermediate keeps their dtype: got int8"
        )
    if b0.ndim < 2 or b1.ndim < 2:
        raise ValueError(f"b0 and b1 must be matrices, got {tuple(b0.shape)} and {tuple(b1.shape)}")
    for addend in add0:
        checks.check_addend("add0", addend, left, a, middle[-1:] if sparse else middle)
    if add1 is not None:
        checks.check_addend("add1", add1, left, a, shape[-1:] if sparse else shape)
    if a.ndim == 1 and b0.ndim + b1.ndim > 4:
        raise ValueError(f"with batched b0 or b1, a must be a matrix, got {tuple(a.shape)}")
    return shape


def _prepare_chain(tensors: tuple[Any, ...], sparse: bool, relu: bool, names: Names) -> Run:
    shape, (a, b0, b1, *addends) = _check_chain(tensors, sparse, names), tensors
    is_reshaped = a.ndim == 1 or _folds(a, [b0, b1], addends)

    def arguments(a: Tensor, b0: Tensor, b1: Tensor, add1: Any, *add0: Tensor) -> tuple[Any, ...]:
        first, second, *more = *add0, None, None
        for tensor in more:  # the kernel takes two
            second = portable.added(second, tensor)
        if is_reshaped:
            a = a[None] if a.ndim == 1 else a.flatten(0, -2)
        return a, b0, b1, first, second, add1

    is_direct = CHAIN.runs_directly(*tensors)
    fused = fused_plan(*arguments(*tensors), relu, sparse) if is_direct else None

    def run(*tensors: Any) -> Tensor:
        given = arguments(*tensors)
        out = CHAIN(*given, relu, sparse) if fused is None else fused(*given)
        return out.view(shape) if is_reshaped else out

    return run


def multiply_twice(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    add0: Tensor | Sequence[Tensor] | None,
    activation: Activation,
    add1: Tensor | None,
    sparse: bool,
    names: Names = ("a", "b0", "b1"),
) -> Tensor:
    """`matmul_chain`, with `sparse` as in `multiply`."""
    listed = add0 if isinstance(add0, (tuple, list)) else [] if add0 is None else [add0]
    operands, addends = checks.as_multiplied(a, b0, b1), checks.as_multiplied(add1, *listed)
    return run_prepared(
        _prepare_chain, operands, addends, sparse, checks.is_relu(activation), names
    )


def matmul_chain(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    *,
    add0: Tensor | Sequence[Tensor] | None = (),
    activation: Activation = None,
    add1: Tensor | None = None,
) -> Tensor:
    """activation(a @ b0 + sum(add0)) @ b1 + add1, in one kernel where that is faster.

    Batches and addends broadcast. The intermediate is rounded to the operands' dtype, and is not
    kept for the backward pass.
    """
    return multiply_twice(a, b0, b1, add0, activation, add1, False)
