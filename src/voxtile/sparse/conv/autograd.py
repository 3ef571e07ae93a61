"""A convolution over a rulebook, with its gradients, on whichever path serves its tensors."""

from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import NO_EPILOGUE, Epilogue
from voxtile.gemm.portable import unrounded_product
from voxtile.gemm.product import product
from voxtile.runtime import device
from voxtile.sparse.channelwise.reduction import Terms, reduce_taps
from voxtile.sparse.checks import refuse_second_derivative
from voxtile.sparse.conv import portable
from voxtile.sparse.conv.operands import WeightView, weight_view
from voxtile.sparse.rulebook.book import Gather, Rulebook


def _gather(rows: Tensor, book: Rulebook, to_fine: bool, groups: int) -> Gather | Tensor:
    """The rows alone, where a plain product serves and no table is needed."""
    return rows if book.is_pointwise and groups == 1 else book.gather(rows, to_fine)


def _multiply(
    gather: Gather | Tensor, weight: Tensor, view: WeightView, epilogue: Epilogue
) -> Tensor:
    if not isinstance(gather, Gather):
        matrix = weight.view(view.stored[0], -1)
        matrix = matrix if view.is_transposed else matrix.mT
        return product(gather, matrix, epilogue.contiguous(), sparse=True)
    if view.is_depthwise:
        return _depthwise(gather, weight.view(view.groups, -1), epilogue)
    on_chip = gather.table.has_kernels(weight.dtype)
    path = device.kernels("sparse.conv.gather_kernel") if on_chip else portable
    out: Tensor = path.gather_multiply(*gather, weight, view, epilogue)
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


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return (weight if weight.dtype == dtype else weight.to(dtype)).contiguous()


def column_sums(values: Tensor) -> Tensor:
    return values.sum(0, dtype=widened(values.dtype))


def gradients(
    grad: Tensor,
    rows: Tensor | None,
    weight: Tensor,
    channels: int,
    book: Rulebook,
    to_fine: bool,
    for_rows: bool,
    weight_dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None]:
    """Those of rows with `channels` channels and, if the rows are given, of the weight."""
    grad, view = grad.contiguous(), weight_view(weight.shape, channels, True)
    grad_rows = None
    back: Any = None
    if for_rows or to_fine:
        back = _gather(grad, book, not to_fine, view.groups)
    if for_rows:
        grad_rows = _multiply(back, _cast(weight, grad.dtype), view, NO_EPILOGUE)
    if rows is None:
        return grad_rows, None
    if book.is_pointwise and view.groups == 1:
        return grad_rows, unrounded_product(grad.mT, rows).to(weight_dtype).view(view.stored)
    # The weight gradient pairs every coarse row with the merged fine rows.
    table, pair = (
        book.to_coarse,
        (back.rows, rows) if to_fine else (grad, book.gather(rows, False).rows),
    )
    path = (
        device.kernels("sparse.conv.weight_kernel") if table.has_kernels(grad.dtype) else portable
    )
    grad_weight = path.weight_gradient(*pair, table, not to_fine, view.groups, weight_dtype)
    return grad_rows, grad_weight.view(view.stored)


def product_along(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """`convolve`, without gradients."""
    view = weight_view(weight.shape, rows.shape[1], False)
    gather = _gather(rows, book, to_fine, view.groups)
    return _multiply(gather, _cast(weight, rows.dtype), view, epilogue)


class _Convolution(torch.autograd.Function):
    """`scale` is a constant here. The weight is cast inside, so its gradient is rounded once."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, *parts: Any
    ) -> Tensor:
        epilogue, cast = Epilogue(*parts), _cast(weight, rows.dtype)
        out = product_along(rows, cast, book, to_fine, epilogue)
        ctx.book, ctx.to_fine, ctx.channels, ctx.dtype = book, to_fine, rows.shape[1], weight.dtype
        paired = rows if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(paired, cast, epilogue.scale, out if epilogue.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("sparse convolution")
        rows, weight, scale, activated = ctx.saved_tensors
        for_rows, _, _, _, for_bias, _, for_shift, for_residual, *_ = ctx.needs_input_grad
        if activated is not None:
            grad = torch.ops.aten.threshold_backward(grad, activated, 0)
        grad_residual = grad if for_residual else None
        grad_shift = column_sums(grad) if for_shift else None
        if scale is not None:
            grad = (grad * scale).to(grad.dtype)
        grad_bias = column_sums(grad) if for_bias else None
        grads = gradients(
            grad, rows, weight, ctx.channels, ctx.book, ctx.to_fine, for_rows, ctx.dtype
        )
        return *grads, None, None, grad_bias, None, grad_shift, grad_residual, *[None] * 4


def convolve(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """Carry `rows` through `weight` [outputs, *kernel, inputs / groups] to the other sites."""
    is_tracked = torch.is_grad_enabled() and (
        weight.requires_grad
        or any(t is not None and t.requires_grad for t in (rows, *epilogue[:6]))
    )
    if not is_tracked:
        return product_along(rows, weight, book, to_fine, epilogue)
    scale = epilogue.scale
    if not (
        epilogue.mean is epilogue.variance is None and (scale is None or not scale.requires_grad)
    ):
        # These gradients need the unscaled product, which a fused kernel never stores.
        unscaled = convolve(rows, weight, book, to_fine, Epilogue(epilogue.bias))
        return epilogue._replace(bias=None).apply(unscaled).to(rows.dtype)
    out: Tensor = _Convolution.apply(rows, weight, book, to_fine, *epilogue)
    return out
