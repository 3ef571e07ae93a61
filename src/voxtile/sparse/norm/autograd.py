"""Batch normalisation on the batch's own statistics, with its gradients."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from voxtile.runtime import device
from voxtile.runtime.operator import quick_apply
from voxtile.sparse.checks import refuse_second_derivative


def _kernels() -> ModuleType:
    return device.kernels("sparse.norm.kernels")


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, scale: Any, shift: Any, residual: Any, how: Any) -> Tensor:
        (updates, ctx.eps, ctx.relu), kernels = how, _kernels()
        rows, residual = rows.contiguous(), residual if residual is None else residual.contiguous()
        statistics = kernels.statistics(rows, updates)
        out: Tensor = kernels.finish(rows, scale, shift, statistics, ctx.eps, residual, ctx.relu)
        activated = out if ctx.relu and residual is not None else None
        ctx.save_for_backward(rows, scale, shift, statistics, activated)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("fused batch normalisation")
        _, for_scale, for_shift, for_residual, _ = ctx.needs_input_grad
        grad_rows, sums, grad_residual = _kernels().gradients(
            grad.contiguous(), ctx.saved_tensors, ctx.eps, ctx.relu, for_residual
        )
        grad_shift, grad_scale = sums.unbind()
        grads = grad_scale if for_scale else None, grad_shift if for_shift else None
        return grad_rows, *grads, grad_residual, None


# Takes two or more rows on a chip, a scale, a shift, a residual, and (updates, eps, relu).
# `updates` is a BatchNorm1d's three buffers, which are updated as it would, and its momentum.
normalise = quick_apply(_Normalise)
