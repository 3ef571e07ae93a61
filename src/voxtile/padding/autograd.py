"""`voxtile::pad` and `voxtile::pad_backward`. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtile.padding import paths
from voxtile.padding.fill import Number
from voxtile.padding.geometry import fold_layout, pad_layout
from voxtile.runtime.operator import Operator


def _allocate_padded(
    x: Tensor,
    history: Tensor | None,
    fill: Tensor | None,
    value: Number,
    amounts: Sequence[int],
    modes: Sequence[str],
    history_axis: int,
) -> Tensor:
    length = 0 if history is None else history.shape[history_axis]
    layout = pad_layout(x.shape, x.stride(), amounts, modes, length, history_axis)
    return x.new_empty_strided(layout.shape, layout.strides)


def _allocate_folded(grad: Tensor, amounts: Sequence[int], modes: Sequence[str]) -> Tensor:
    layout = fold_layout(grad.shape, grad.stride(), amounts, modes)
    return grad.new_empty_strided(layout.shape, layout.strides)


def _keep_for_pad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, history, _, _, amounts, modes, history_axis = inputs
    ctx.rule = amounts, modes
    ctx.history = None if history is None else (history_axis, history.shape[history_axis])


def _fill_gradient(grad: Tensor, folded: Tensor, rule: tuple[Any, Any]) -> Tensor:
    unfilled = folded.new_zeros((), dtype=torch.bool).expand(folded.shape)
    return grad.where(PAD(unfilled, None, None, True, *rule, 0), 0).sum()


def _pad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_history, grad_fill = FOLD(grad, *ctx.rule), None, None
    if ctx.needs_input_grad[2]:
        grad_fill = _fill_gradient(grad, grad_x, ctx.rule)
    if ctx.history is not None:
        axis, length = ctx.history
        grad_history, grad_x = grad_x.split_with_sizes((length, grad_x.shape[axis] - length), axis)
    return grad_x, grad_history, grad_fill, None, None, None, None


def _keep_for_fold(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rule = inputs[1:]


def _fold_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return PAD(grad, None, None, 0, *ctx.rule, 0), None, None


PAD = Operator(
    "pad",
    "(Tensor x, Tensor? history, Tensor? fill, Scalar value, SymInt[] amounts, str[] modes,"
    " int history_axis) -> Tensor",
    run=paths.pad,
    portable=paths.portable_pad,
    fake=_allocate_padded,
    keep=_keep_for_pad,
    backward=_pad_backward,
)
FOLD = Operator(
    "pad_backward",
    "(Tensor grad, SymInt[] amounts, str[] modes) -> Tensor",
    run=paths.fold,
    portable=paths.portable_fold,
    fake=_allocate_folded,
    keep=_keep_for_fold,
    backward=_fold_backward,
)
