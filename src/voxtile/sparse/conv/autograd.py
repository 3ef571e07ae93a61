"""A convolution over a rulebook, with its gradients, on whichever path serves its tensors."""

from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import Epilogue
from voxtile.gemm.portable import unrounded_product
from voxtile.gemm.product import product
from voxtile.runtime import device
from voxtile.sparse.channelwise.reduction import Terms, reduce_taps
from voxtile.sparse.checks import refuse_second_derivative
from voxtile.sparse.conv import portable
from voxtile.sparse.rulebook.book import Gather, Rulebook


def _gather(rows: Tensor, book: Rulebook, to_fine: bool, groups: int) -> Gather | Tensor:
    """The rows alone, where a plain product serves and no table is needed."""
    return rows if book.is_pointwise and groups == 1 else book.gather(rows, to_fine)


def _multiply(gather: Gather | Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """`weight` is [groups, outputs, taps, inputs]."""
    if not isinstance(gather, Gather):
        return product(gather, weight.squeeze(0, 2).mT, epilogue.contiguous(), sparse=True)
    groups, outputs, taps, inputs = weight.shape
    if groups > 1 and outputs == inputs == 1:
        return _depthwise(gather, weight.view(groups, taps), epilogue)
    on_chip = gather.table.has_kernels(weight.dtype)
    path = device.kernels("sparse.conv.gather_kernel") if on_chip else portable
    out: Tensor = path.gather_multiply(*gather, weight, epilogue)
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


def _flat(weight: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    shape = weight.shape
    if weight.dtype != dtype:
        weight = weight.to(dtype)
    return weight.contiguous().view(groups, shape[0] // groups, -1, shape[-1])


def _column_sums(values: Tensor) -> Tensor:
    return values.sum(0, dtype=widened(values.dtype))


class _Convolution(torch.autograd.Function):
    """`scale` is a constant here. The weight is cast inside, so its gradient is rounded once."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, *parts: Any
    ) -> Tensor:
        epilogue, groups = Epilogue(*parts), rows.shape[1] // weight.shape[-1]
        gather, flat = _gather(rows, book, to_fine, groups), _flat(weight, groups, rows.dtype)
        out = _multiply(gather, flat, epilogue)
        ctx.book, ctx.to_fine, ctx.is_plain = book, to_fine, gather is rows
        ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype
        # The weight gradient pairs every coarse row with the merged fine rows.
        merged = gather.rows if isinstance(gather, Gather) and not to_fine else rows
        paired = merged if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(paired, flat, epilogue.scale, out if epilogue.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("sparse convolution")
        rows, weight, scale, activated = ctx.saved_tensors
        for_rows, for_weight, _, _, for_bias, _, for_shift, for_residual, _ = ctx.needs_input_grad
        if activated is not None:
            grad = torch.ops.aten.threshold_backward(grad, activated, 0)
        grad_residual = grad if for_residual else None
        grad_shift = _column_sums(grad) if for_shift else None
        if scale is not None:
            grad = (grad * scale).to(grad.dtype)
        grad_bias = _column_sums(grad) if for_bias else None

        grad, groups = grad.contiguous(), weight.shape[0]
        grad_rows = grad_weight = None
        back: Any = None
        if for_rows or ctx.to_fine:
            back = _gather(grad, ctx.book, not ctx.to_fine, groups)
        if for_rows:
            grad_rows = _multiply(back, weight.transpose(1, 3), Epilogue())
        if for_weight and ctx.is_plain:
            grad_weight = unrounded_product(grad.mT, rows).to(ctx.weight_dtype)
        elif for_weight:
            table, merged = ctx.book.to_coarse, back.rows if ctx.to_fine else grad
            on_chip = table.has_kernels(grad.dtype)
            path = device.kernels("sparse.conv.weight_kernel") if on_chip else portable
            grad_weight = path.weight_gradient(
                merged, rows, table, not ctx.to_fine, groups, ctx.weight_dtype
            )
        if grad_weight is not None:
            grad_weight = grad_weight.view(ctx.weight_shape)
        return grad_rows, grad_weight, None, None, grad_bias, None, grad_shift, grad_residual, None


def convolve(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """Carry `rows` through `weight` [outputs, *kernel, inputs / groups] to the other sites."""
    is_tracked = torch.is_grad_enabled() and (
        weight.requires_grad
        or any(t is not None and t.requires_grad for t in (rows, *epilogue[:4]))
    )
    if not is_tracked:
        groups = rows.shape[1] // weight.shape[-1]
        gather = _gather(rows, book, to_fine, groups)
        return _multiply(gather, _flat(weight, groups, rows.dtype), epilogue)
    if epilogue.scale is not None and epilogue.scale.requires_grad:
        # The scale's gradient needs the unscaled product, which a fused kernel never stores.
        unscaled = convolve(rows, weight, book, to_fine, Epilogue(epilogue.bias))
        return epilogue._replace(bias=None).apply(unscaled).to(rows.dtype)
    out: Tensor = _Convolution.apply(rows, weight, book, to_fine, *epilogue)
    return out
