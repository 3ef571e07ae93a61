"""`relu` and `relu_`: checks, gradients and the portable path."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from voxtile.arguments import check_strided
from voxtile.dtypes import COMMON, PACKED_FLOAT4
from voxtile.runtime import device
from voxtile.runtime.operator import Operator, is_plain, is_transformed, is_watched


@cache
def _kernel() -> Callable[[Tensor, Tensor, Tensor | None], None]:
    from voxtile.activation.kernel import launch  # imports Triton

    return launch


def _on_kernel(x: Tensor) -> bool:
    return x.dtype in COMMON and device.kernel_chip(x.device) is not None


def _portable_relu(x: Tensor) -> Tensor:
    if x.dtype in COMMON:
        return torch.relu(x)
    if x.dtype == PACKED_FLOAT4:
        codes = x.view(torch.uint8)
        return (codes & ~(((codes & 0x88) >> 3) * 15)).view(x.dtype)
    return x.float().relu().to(x.dtype) if x.is_floating_point() else x.clone()


def _portable_gradient(grad: Tensor, result: Tensor) -> Tensor:
    if result.dtype not in COMMON:
        return _portable_gradient(grad.float(), result.float()).to(grad.dtype)
    out: Tensor = torch.ops.aten.threshold_backward.default(grad, result, 0)
    return out


def _relu(x: Tensor) -> Tensor:
    if not _on_kernel(x):
        return _portable_relu(x)
    out = torch.empty_like(x)
    _kernel()(out, x, None)
    return out


def _gradient(grad: Tensor, result: Tensor) -> Tensor:
    if not _on_kernel(result):
        return _portable_gradient(grad, result)
    out = torch.empty_like(result)
    _kernel()(out, result, grad)
    return out


def _allocate(*tensors: Tensor) -> Tensor:
    """The result as the path that will run lays it out."""
    if _on_kernel(tensors[-1]):
        return torch.empty_like(tensors[-1])
    return _portable_relu(*tensors) if len(tensors) == 1 else _portable_gradient(*tensors)


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    (result,) = ctx.saved_tensors
    return GRADIENT(grad, result.detach())  # it only selects, so no gradient flows back to it


RELU = Operator(
    "relu",
    "(Tensor x) -> Tensor",
    run=_relu,
    portable=_portable_relu,
    fake=_allocate,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(output),
    backward=_backward,
)
GRADIENT = Operator(
    "relu_backward",
    "(Tensor grad, Tensor result) -> Tensor",
    run=_gradient,
    portable=_portable_gradient,
    fake=_allocate,
    keep=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    backward=lambda ctx, grad: (_backward(ctx, grad), None),
)


class _InPlace(torch.autograd.Function):
    """Autograd's share of `relu_`. It comes first, so that a refusal leaves the values alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)  # a hook may copy it now, which gives the same gradient
        return x

    backward = staticmethod(_backward)


def _check(x: Tensor) -> None:
    check_strided("x", x)
    if x.is_complex():
        raise TypeError(f"x must be real, got {x.dtype}")


def _suits_pytorch(x: Tensor) -> bool:
    """Its ReLU reaches the copy rate on dense memory, and its compiler fuses it with others."""
    if x.dtype not in COMMON:
        return False
    if is_dynamo_compiling() or x.is_contiguous() or is_transformed() or not is_plain(x):
        return True
    return is_watched() or torch.ops.aten.is_non_overlapping_and_dense.default(x)


def relu(x: Tensor) -> Tensor:
    """max(x, 0), laid out like `x`. NaN stays NaN."""
    _check(x)
    return torch.relu(x) if _suits_pytorch(x) else RELU(x)


def relu_(x: Tensor) -> Tensor:
    """`relu` in place. Returns `x`."""
    _check(x)
    strides = x.stride()
    if 0 in strides and any(s == 0 and n > 1 for s, n in zip(strides, x.shape, strict=True)):
        raise ValueError("x is expanded, so its elements share memory: use relu, or clone x")
    if x.dtype not in COMMON:
        return x.copy_(RELU(x))
    if _suits_pytorch(x) or not _on_kernel(x):
        return torch.relu_(x)
    if x.requires_grad and torch.is_grad_enabled():
        _InPlace.apply(x)
    else:
        torch.autograd.graph.increment_version(x)
    _kernel()(x, x, None)
    return x
