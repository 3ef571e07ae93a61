"""Batch normalisation on the batch's own statistics, with its gradients."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.runtime import device
from voxtile.sparse.checks import refuse_second_derivative


def _kernels() -> ModuleType:
    return device.kernels("sparse.norm.kernels")


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, scale: Any, shift: Any, residual: Any, *rest: Any
    ) -> Tensor:
        running, ctx.eps, ctx.relu = rest
        mean, variance = _kernels().statistics(rows, running)
        epilogue = Epilogue(None, scale, shift, residual, mean, variance, ctx.eps, ctx.relu)
        out: Tensor = _kernels().finish(rows, epilogue)
        activated = out if ctx.relu and residual is not None else None
        ctx.save_for_backward(rows, activated, scale, shift, mean, variance)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("fused batch normalisation")
        rows, activated, scale, shift, mean, variance = ctx.saved_tensors
        _, for_scale, for_shift, for_residual, *_ = ctx.needs_input_grad
        epilogue = Epilogue(None, scale, shift, None, mean, variance, ctx.eps, ctx.relu)
        grad_rows, sums, grad_residual = _kernels().gradients(
            grad.contiguous(), rows, activated, epilogue, for_residual
        )
        grad_shift, grad_scale = sums.unbind()
        grads = grad_scale if for_scale else None, grad_shift if for_shift else None
        return grad_rows, *grads, grad_residual, None, None, None


def normalise(rows: Tensor, running: tuple[Any, ...], epilogue: Epilogue) -> Tensor:
    """The epilogue, with the mean and variance of these two or more rows, on a chip.

    `running` is a BatchNorm1d's three buffers, which are updated as it would, and its momentum.
    """
    _, scale, shift, residual, _, _, eps, relu = epilogue
    out: Tensor = _Normalise.apply(rows.contiguous(), scale, shift, residual, running, eps, relu)
    return out
