"""A convolution over a rulebook, with its gradients, on whichever path serves its tensors."""

from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import NO_EPILOGUE, Epilogue
from voxtile.gemm.layer_gradients import layer_gradients
from voxtile.gemm.portable import unrounded_product
from voxtile.gemm.product import product
from voxtile.runtime import device
from voxtile.runtime.cpu import suits_cpu_kernels
from voxtile.runtime.operator import quick_apply
from voxtile.sparse.channelwise.reduction import Terms, reduce_taps
from voxtile.sparse.checks import refuse_second_derivative
from voxtile.sparse.conv import portable
from voxtile.sparse.conv.operands import WeightView, weight_view
from voxtile.sparse.rulebook.book import Gather, Rulebook

LEAST_CPU_GROUP = 16  # channels. The weight gradient of fewer would leave its vectors mostly empty


def _multiply(
    rows: Tensor,
    weight: Tensor,
    view: WeightView,
    book: Rulebook,
    to_fine: bool,
    epilogue: Epilogue,
) -> Tensor:
    dtype = rows.dtype
    weight = (weight if weight.dtype is dtype else weight.to(dtype)).contiguous()
    if book.is_pointwise and view.groups == 1:  # a plain product, which needs no table
        matrix = weight.view(view.stored[0], -1)
        matrix = matrix if view.is_transposed else matrix.mT
        return product(rows, matrix, epilogue.contiguous(), sparse=True)
    rows, table, mirror = gather = book.gather(rows, to_fine)
    if view.is_depthwise:
        return _depthwise(gather, weight.view(view.groups, -1), epilogue)
    if table.has_kernels(dtype):
        path = device.kernels("sparse.conv.gather_kernel")
    elif suits_cpu_kernels(rows, weight, *epilogue[:6]):
        path = device.kernels("sparse.conv.cpu_gather")
    else:
        path = portable
    out: Tensor = path.gather_multiply(rows, table, mirror, weight, view, epilogue)
    return out


def _depthwise(gather: Gather, weight: Tensor, epilogue: Epilogue) -> Tensor:
    rows, table, mirror = gather
    if table.has_kernels(rows.dtype):
        kernels = device.kernels("sparse.conv.depthwise_kernels")
        if table.is_shared or kernels.is_wide(rows):  # one narrow layer does not repay tiles
            out: Tensor = kernels.weigh(*gather, weight, epilogue)
            return out
    terms = Terms((weight.flip(1) if mirror else weight).T.contiguous())
    return reduce_taps(rows, table, "sum", terms, epilogue)


def column_sums(values: Tensor) -> Tensor:
    if device.kernel_chip(values.device) is None or values.dtype == torch.float64:
        return values.sum(0, dtype=widened(values.dtype))
    sums: Tensor = device.kernels("sparse.norm.kernels").column_sums(values.contiguous())
    return sums


def gradients(
    grad: Tensor,
    rows: Tensor | None,
    weight: Tensor,
    channels: int,
    book: Rulebook,
    to_fine: bool,
    for_rows: bool,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, ...]:
    """Of rows with `channels` channels, the weight if they are given, and a bias with a dtype."""
    grad, view = grad.contiguous(), weight_view(weight.shape, channels, True)
    grad_rows = _multiply(grad, weight, view, book, not to_fine, NO_EPILOGUE) if for_rows else None
    if rows is None:
        grad_weight = None
    elif not book.is_pointwise or view.groups > 1:
        grad_weight = _weight_gradient(grad, rows, view, book, to_fine, weight_dtype)
    elif both := layer_gradients(grad, rows, view.stored, weight_dtype, bias_dtype):
        return grad_rows, *both
    else:
        grad_weight = unrounded_product(grad.mT, rows).to(weight_dtype).view(view.stored)
    return grad_rows, grad_weight, None if bias_dtype is None else column_sums(grad)


def _weight_gradient(
    grad: Tensor, rows: Tensor, view: WeightView, book: Rulebook, to_fine: bool, dtype: torch.dtype
) -> Tensor:
    # The weight gradient pairs every coarse row with the merged fine rows.
    table, fine = book.to_coarse, book.gather(grad if to_fine else rows, False)[0]
    pair = (fine, rows) if to_fine else (grad, fine)
    if table.has_kernels(grad.dtype):
        path = device.kernels("sparse.conv.weight_kernel")
    elif (view.groups == 1 or view.stored[-1] >= LEAST_CPU_GROUP) and suits_cpu_kernels(*pair):
        path = device.kernels("sparse.conv.cpu_weight")
    else:
        path = portable
    found: Tensor = path.weight_gradient(*pair, table, not to_fine, view, dtype)
    return found


def product_along(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """`convolve`, without gradients."""
    view = weight_view(weight.shape, rows.shape[1], False)
    return _multiply(rows, weight, view, book, to_fine, epilogue)


class _Convolution(torch.autograd.Function):
    """`scale` is a constant here. The weight is cast inside, so its gradient is rounded once."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        """`rest` is the epilogue's bias, shift and residual, then what has no gradient."""
        book, to_fine, epilogue = rest[3]
        cast = weight if weight.dtype is rows.dtype else weight.to(rows.dtype)
        out = product_along(rows, cast, book, to_fine, epilogue)
        ctx.way = rows.shape[1], book, to_fine
        ctx.dtypes = weight.dtype, rest[0].dtype if ctx.needs_input_grad[2] else None
        paired = rows if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(paired, cast, epilogue.scale, out if epilogue.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("sparse convolution")
        rows, weight, scale, activated = ctx.saved_tensors
        for_rows, _, _, for_shift, for_residual, _ = ctx.needs_input_grad
        if activated is not None:
            grad = torch.ops.aten.threshold_backward(grad, activated, 0)
        grad_residual = grad if for_residual else None
        grad_shift = column_sums(grad) if for_shift else None
        if scale is not None:
            grad = (grad * scale).to(grad.dtype)
        channels, book, to_fine = ctx.way
        grads = gradients(grad, rows, weight, channels, book, to_fine, for_rows, *ctx.dtypes)
        return *grads, grad_shift, grad_residual, None


_apply = quick_apply(_Convolution)


def convolve(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """Carry `rows` through `weight` [outputs, *kernel, inputs / groups] to the other sites."""
    bias, scale, shift, residual, mean, variance, _, _ = epilogue
    if not (mean is variance is None and (scale is None or not scale.requires_grad)):
        # These gradients need the unscaled product, which a fused kernel never stores.
        unscaled = convolve(rows, weight, book, to_fine, Epilogue(bias))
        return epilogue._replace(bias=None).apply(unscaled).to(rows.dtype)
    out: Tensor = _apply(rows, weight, bias, shift, residual, (book, to_fine, epilogue))
    return out
