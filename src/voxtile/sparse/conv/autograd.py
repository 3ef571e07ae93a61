"""A convolution over a rulebook, with its gradients, on whichever path serves its tensors."""

from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.gemm.portable import unrounded_product
from voxtile.gemm.product import product
from voxtile.sparse.conv import portable
from voxtile.sparse.rulebook.book import Gather, Rulebook
from voxtile.sparse.rulebook.sites import Table


@cache
def _kernels() -> tuple[ModuleType, ModuleType]:
    from voxtile.sparse.conv import gather_kernel, weight_kernel  # these import Triton

    return gather_kernel, weight_kernel


def _path(table: Table, dtype: torch.dtype) -> tuple[ModuleType, ModuleType]:
    """The modules that hold `gather_multiply` and `weight_gradient` for this table and dtype."""
    return (portable, portable) if table.chip is None or dtype == torch.float64 else _kernels()


def _multiply(gather: Gather, weight: Tensor, epilogue: Epilogue) -> Tensor:
    if gather.table is None:
        return product(gather.rows, weight[:, 0].mT, epilogue.contiguous(), sparse=True)
    path, _ = _path(gather.table, weight.dtype)
    out: Tensor = path.gather_multiply(*gather, weight, epilogue)
    return out


def _flat(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).contiguous().view(weight.shape[0], -1, weight.shape[-1])


def _column_sums(values: Tensor) -> Tensor:
    return values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32))


class _Convolution(torch.autograd.Function):
    """`scale` is a constant here. The weight is cast inside, so its gradient is rounded once."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, *parts: Any
    ) -> Tensor:
        epilogue = Epilogue(*parts)
        gather, flat = book.gather(rows, to_fine), _flat(weight, rows.dtype)
        out = _multiply(gather, flat, epilogue)
        ctx.book, ctx.to_fine, ctx.is_pointwise = book, to_fine, gather.table is None
        ctx.weight_shape, ctx.weight_dtype = weight.shape, weight.dtype
        # The weight gradient pairs every coarse row with the merged fine rows.
        paired = (rows if to_fine else gather.rows) if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(paired, flat, epilogue.scale, out if epilogue.relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("sparse convolution has no second derivative (create_graph=True)")
        rows, weight, scale, activated = ctx.saved_tensors
        for_rows, for_weight, _, _, for_bias, _, for_shift, for_residual, _ = ctx.needs_input_grad
        if activated is not None:
            grad = torch.ops.aten.threshold_backward(grad, activated, 0)
        grad_residual = grad if for_residual else None
        grad_shift = _column_sums(grad) if for_shift else None
        if scale is not None:
            grad = (grad * scale).to(grad.dtype)
        grad_bias = _column_sums(grad) if for_bias else None

        grad = grad.contiguous()
        grad_rows = grad_weight = None
        if for_rows or ctx.to_fine:
            back = ctx.book.gather(grad, not ctx.to_fine)
        if for_rows:
            grad_rows = _multiply(back, weight.permute(2, 1, 0), Epilogue())
        if for_weight and ctx.is_pointwise:
            grad_weight = (
                unrounded_product(grad.mT, rows).to(ctx.weight_dtype).view(ctx.weight_shape)
            )
        elif for_weight:
            table = ctx.book.to_coarse
            _, path = _path(table, grad.dtype)
            grad_weight = path.weight_gradient(
                back.rows if ctx.to_fine else grad, rows, table, not ctx.to_fine, ctx.weight_dtype
            ).view(ctx.weight_shape)
        return grad_rows, grad_weight, None, None, grad_bias, None, grad_shift, grad_residual, None


def convolve(
    rows: Tensor, weight: Tensor, book: Rulebook, to_fine: bool, epilogue: Epilogue
) -> Tensor:
    """Carry `rows` through `weight` [outputs, *kernel, inputs] to the rulebook's other sites."""
    tensors = rows, weight, *epilogue[:4]
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)):
        return _multiply(book.gather(rows, to_fine), _flat(weight, rows.dtype), epilogue)
    if epilogue.scale is not None and epilogue.scale.requires_grad:
        # The scale's gradient needs the unscaled product, which a fused kernel never stores.
        unscaled = convolve(rows, weight, book, to_fine, Epilogue(epilogue.bias))
        return epilogue._replace(bias=None).apply(unscaled).to(rows.dtype)
    out: Tensor = _Convolution.apply(rows, weight, book, to_fine, *epilogue)
    return out
