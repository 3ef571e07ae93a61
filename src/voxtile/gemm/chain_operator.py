"""`voxtile::matmul_chain`, and the operator that gives its gradients."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from voxtile.activation.ops import GRADIENT as RELU_GRADIENT
from voxtile.gemm import portable
from voxtile.gemm.chain import chained_product
from voxtile.gemm.chain_gradients import Gradients, fused_gradients
from voxtile.gemm.matmul_operator import (
    MATMUL,
    Form,
    allocate_product,
    left_gradient,
    right_gradient,
)
from voxtile.runtime.operator import Operator, is_plain, is_transformed, is_watched


def _gradients_by_products(
    grad: Tensor, inputs: Sequence[Any], relu: bool, sparse: bool, needs: Sequence[bool]
) -> Gradients:
    """As `fused_gradients`, and differentiable."""
    a, b0, b1, first, second = inputs
    for_a, for_b0, for_b1, *for_addends = needs
    hidden = MATMUL(a, b0, portable.added(first, second), relu, sparse)
    grad_b1 = right_gradient(grad, hidden, Form.of(b1), sparse) if for_b1 else None
    if not (for_a or for_b0 or any(for_addends)):
        return [None, None, grad_b1, None, None]
    back = left_gradient(grad, Form.of(hidden), b1, sparse)
    if relu:
        back = RELU_GRADIENT(back, hidden.detach())
    grad_a = left_gradient(back, Form.of(a), b0, sparse) if for_a else None
    grad_b0 = right_gradient(back, a, Form.of(b0), sparse) if for_b0 else None
    return [grad_a, grad_b0, grad_b1, back, back]


def _needed(grads: Sequence[Any], inputs: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    """Summed over the axes along which their inputs were broadcast."""
    pairs = compress(zip(grads, inputs, strict=True), needs)
    return [x if x.shape == like.shape else x.sum_to_size(like.shape) for x, like in pairs]


def _allocate_like(like: Tensor) -> Tensor:
    if Form.of(like).transposed:
        return like.new_empty(like.mT.shape).mT
    return like.new_empty(like.shape)


def _lies_like(values: Tensor, like: Tensor) -> bool:
    """Whether `values` has the strides that `_allocate_like` gives."""
    return (values.mT if Form.of(like).transposed else values).is_contiguous()


def _allocate_gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    return list(map(_allocate_like, compress(arguments, arguments[-1])))


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """Only those that are needed, each in memory of its own."""
    inputs, (relu, sparse, needs) = arguments[:5], arguments[5:]
    grads = fused_gradients(grad, inputs, relu, sparse, tuple(needs))
    found = _needed(
        grads or _gradients_by_products(grad, inputs, relu, sparse, needs), inputs, needs
    )
    for place, (values, like) in enumerate(zip(found, compress(inputs, needs), strict=True)):
        shared = needs[4] and place == len(found) - 1  # both addends may have one gradient
        if shared or values.dtype != like.dtype or not _lies_like(values, like):
            found[place] = _allocate_like(like).copy_(values)
    return found


_REGISTERED_GRADIENTS = torch.library.custom_op(
    "voxtile::matmul_chain_backward",
    _gradients,
    mutates_args=(),
    schema="(Tensor grad, Tensor a, Tensor b0, Tensor b1, Tensor? first, Tensor? second,"
    " bool relu, bool sparse, bool[] needs) -> Tensor[]",
)
_REGISTERED_GRADIENTS.register_fake(_allocate_gradients)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.last_shape = None if inputs[5] is None else inputs[5].shape
    ctx.options = inputs[6:]
    ctx.save_for_backward(*inputs[:5])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, needs, (relu, sparse) = ctx.saved_tensors, ctx.needs_input_grad[:5], ctx.options
    watched = is_watched()
    plain = all(is_plain(tensor) for tensor in (grad, *inputs) if tensor is not None)
    if not any(needs):
        found = []
    elif torch.is_grad_enabled() or is_transformed() or not (watched or plain):
        found = _needed(_gradients_by_products(grad, inputs, relu, sparse, needs), inputs, needs)
    else:
        found = (_REGISTERED_GRADIENTS if watched else _gradients)(
            grad, *inputs, relu, sparse, needs
        )
    grads = [found.pop(0) if need else None for need in needs]
    return *grads, grad.sum_to_size(ctx.last_shape) if ctx.needs_input_grad[5] else None, None, None


CHAIN = Operator(
    "matmul_chain",
    "(Tensor a, Tensor b0, Tensor b1, Tensor? first, Tensor? second, Tensor? last, bool relu,"
    " bool sparse) -> Tensor",
    run=chained_product,
    portable=lambda *arguments: portable.chain(*arguments[:-1]),
    fake=lambda a, b0, b1, *_: allocate_product(a, b0, b1),
    keep=_keep,
    backward=_backward,
)
