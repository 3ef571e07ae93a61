"""The public products. They check their arguments, and bring them to the operators' form."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from voxtile.gemm import checks, portable
from voxtile.gemm.chain_operator import CHAIN
from voxtile.gemm.matmul_operator import MATMUL
from voxtile.gemm.product import call_of, runs_on_pytorch
from voxtile.runtime import device
from voxtile.runtime.operator import is_plain, is_watched

Activation = Literal["relu"] | None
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
    """Whether no pass would run a kernel of ours. PyTorch's autograd then costs the host less."""
    if device.kernel_chip(a.device) is None:
        return True
    if sparse or a.dtype == torch.int8:
        return False
    work = max(a.numel() * b.shape[-1], a.shape[-2] * b.numel())
    if work < LEAST_WORK:
        return True
    is_short = work < TRAINING_FACTOR * LEAST_WORK
    trains = is_short and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if trains and a.numel() + b.numel() + work // max(a.shape[-1], 1) < FEW_ELEMENTS:
        return True
    misaligned = a.itemsize == 2 and (a.shape[-1] | b.shape[-1]) % 8  # then gradients may gain
    if misaligned or not all(t is None or is_plain(t) for t in (a, b, bias)):
        return False
    return runs_on_pytorch(call_of(a, b, bias, relu, sparse, a.dtype))


def _run(*arguments: Any) -> Tensor:
    if not is_watched() and _is_left_to_pytorch(*arguments):
        return portable.product(*arguments[:-1])
    return MATMUL(*arguments)


def multiply(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    activation: Activation,
    sparse: bool,
    names: tuple[str, str] = ("a", "b"),
) -> Tensor:
    """`matmul`. If `a` holds a sparse tensor's rows, no compile depends on their number.

    `names` are those by which the user knows the operands.
    """
    (left, right), relu = names, checks.is_relu(activation)
    a, b = checks.operand(left, a), checks.operand(right, b)
    shape = checks.product_shape(left, a, a.shape, right, b)
    if bias is not None:
        bias = checks.addend("bias", bias, left, a, portable.result_dtype(a.dtype), shape)
    if a.ndim > 1 and b.ndim > 1 and not _folds(a, [b], [bias]):
        return _run(a, b, bias, relu, sparse)
    if b.ndim == 1:
        b, bias = b[:, None], bias if bias is None else bias[..., None]
    if a.ndim == 1:
        a, bias = a[None], bias if bias is None or bias.ndim < 2 else bias[..., None, :]
    if _folds(a, [b], [bias]):
        a = a.flatten(0, -2)
    return _run(a, b, bias, relu, sparse).view(shape)


def matmul(
    a: Tensor, b: Tensor, *, bias: Tensor | None = None, activation: Activation = None
) -> Tensor:
    """activation(a @ b + bias), contiguous, with the shapes and broadcasting of `torch.matmul`.

    `bias` broadcasts to the result. int8 operands give int32.
    """
    return multiply(a, b, bias, activation, False)


def multiply_twice(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    add0: Tensor | Sequence[Tensor] | None,
    activation: Activation,
    add1: Tensor | None,
    sparse: bool,
    names: tuple[str, str, str] = ("a", "b0", "b1"),
) -> Tensor:
    """`matmul_chain`, with `sparse` and `names` as in `multiply`."""
    (left, inner, right), relu = names, checks.is_relu(activation)
    a, b0, b1 = checks.operand(left, a), checks.operand(inner, b0), checks.operand(right, b1)
    middle = checks.product_shape(left, a, a.shape, inner, b0)
    shape = checks.product_shape(f"{left} @ {inner}", a, middle, right, b1)
    if a.dtype == torch.int8:
        raise TypeError(
            "matmul_chain takes floats, since its intermediate keeps their dtype: got int8"
        )
    if b0.ndim < 2 or b1.ndim < 2:
        raise ValueError(f"b0 and b1 must be matrices, got {tuple(b0.shape)} and {tuple(b1.shape)}")
    listed: Sequence[Any] = (
        add0 if isinstance(add0, (tuple, list)) else [] if add0 is None else [add0]
    )
    addends = [checks.addend("add0", tensor, left, a, a.dtype, middle) for tensor in listed]
    if add1 is not None:
        add1 = checks.addend("add1", add1, left, a, a.dtype, shape)
    if a.ndim == 1 and b0.ndim + b1.ndim > 4:
        raise ValueError(f"with batched b0 or b1, a must be a matrix, got {tuple(a.shape)}")

    first, second, *more = *addends, None, None
    for tensor in more:  # the kernel takes two
        second = portable.added(second, tensor)
    if a.ndim == 1:
        a = a[None]
    elif _folds(a, [b0, b1], [first, second, add1]):
        a = a.flatten(0, -2)
    out = CHAIN(a, b0, b1, first, second, add1, relu, sparse)
    return out if out.ndim == len(shape) else out.view(shape)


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
