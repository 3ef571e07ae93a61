"""The public sparse convolutions: they check their arguments and find the rulebook."""

import math
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.epilogue import Epilogue
from voxtile.gemm.ops import multiply
from voxtile.gemm.product import product
from voxtile.runtime.compiling import remembered, traceable, untraced
from voxtile.runtime.device import product_dtype
from voxtile.runtime.operator import is_watched
from voxtile.sparse.checks import check_floats, float_features, step_up
from voxtile.sparse.conv.autograd import convolve
from voxtile.sparse.conv.operator import convolve_traced
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.rulebook.domain import Step
from voxtile.sparse.rulebook.traced import Route
from voxtile.sparse.tensor import SparseTensor, check_sparse

MAX_WEIGHT_ELEMENTS = 2**30
PARTS = Epilogue._fields[:6]


class Fused(TypedDict, total=False):
    """Keywords of every convolution.

    relu((conv + bias - mean) / sqrt(variance + eps) * scale + shift + residual)
    """

    mean: Tensor | None  # [Co]
    variance: Tensor | None  # [Co]
    eps: float
    scale: Tensor | None  # [Co]
    shift: Tensor | None  # [Co]
    residual: Tensor | None  # [output rows, Co]
    relu: bool


@traceable
def submanifold_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dilation: PerAxis = 1,
    groups: int = 1,
    **fused: Unpack[Fused],
) -> SparseTensor:
    """A convolution whose output has the sites of `x`, in the same order.

    `weight` is [Co, *kernel, Ci / groups], with an odd kernel size on every axis. At the sites,
    the result equals `conv3d(x.dense(), weight.movedim(-1, 1), bias, padding="same")`.
    """
    kernel = checked_kernel(float_features("x", x), len(x.shape), weight, groups)
    step = x.domain.submanifold(Geometry.centred(len(kernel), kernel, dilation))
    out = convolve_along(step, x.features, weight, Epilogue(bias, **fused))
    return SparseTensor.on(step.domain, out)


@traceable
def sparse_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    **fused: Unpack[Fused],
) -> SparseTensor:
    """A convolution with an output at every site that an input reaches, in sorted order.

    `weight` is [Co, *kernel, Ci / groups]. At those sites, the result equals
    `conv3d(x.dense(), weight.movedim(-1, 1), bias, stride, padding, dilation, groups)`.
    """
    kernel = checked_kernel(float_features("x", x), len(x.shape), weight, groups)
    step = x.domain.coarser(Geometry.of(len(kernel), kernel, stride, padding, dilation))
    out = convolve_along(step, x.features, weight, Epilogue(bias, **fused))
    return SparseTensor.on(step.domain, out)


@traceable
def sparse_conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    onto: SparseTensor | None = None,
    *,
    dilation: PerAxis = 1,
    output_padding: PerAxis = 0,
    groups: int = 1,
    **fused: Unpack[Fused],
) -> SparseTensor:
    """A transposed convolution, with an output at every site that an input reaches, sorted.

    With `onto`, the output has that tensor's sites and row order instead: the inverse convolution.
    `weight` is [Co, *kernel, Ci / groups]. At the output sites, the result for one group equals
    `conv_transpose3d(x.dense(), weight.movedim(-1, 0), bias, stride, padding, output_padding)`.
    """
    kernel = checked_kernel(float_features("x", x), len(x.shape), weight, groups)
    geometry = Geometry.of(len(kernel), kernel, stride, padding, dilation)
    step = step_up(x, geometry, onto, output_padding)
    out = convolve_along(step, x.features, weight, Epilogue(bias, **fused))
    return SparseTensor.on(step.domain, out)


@untraced
def rulebook(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    submanifold: bool = False,
) -> Rulebook:
    """The output sites and neighbour tables that a convolution of `x` with this geometry uses."""
    check_sparse("x", x)
    ndim = len(x.shape)
    geometry = Geometry.of(ndim, kernel_size, stride, padding, dilation)
    if not submanifold:
        return x.domain.coarser(geometry).book
    centred = Geometry.centred(ndim, kernel_size, dilation)
    if max(geometry.stride) > 1 or (any(geometry.padding) and geometry != centred):
        raise ValueError(
            f"a submanifold rulebook has stride 1 and padding {centred.padding}, "
            f"got stride {stride} and padding {padding}"
        )
    return x.domain.submanifold(centred).book


def checked_kernel(features: Tensor, axes: int, weight: Tensor, groups: int) -> tuple[int, ...]:
    """The kernel size of a weight that suits the features of `x`."""
    check_floats("weight", weight, features.device)
    kernel = _kernel_size(weight.shape, axes, features.shape[1], groups)
    if weight.dtype != features.dtype and product_dtype(weight) != product_dtype(features):
        raise TypeError(f"weight is {weight.dtype} but x.features is {features.dtype}")
    return kernel


@remembered
def _kernel_size(shape: tuple[int, ...], axes: int, channels: int, groups: int) -> tuple[int, ...]:
    shape = tuple(shape)
    if len(shape) != axes + 2 or not 0 < math.prod(shape) <= MAX_WEIGHT_ELEMENTS:
        raise ValueError(
            f"weight must be [Co, *kernel, Ci] with {axes} kernel axes "
            f"and 1 to 2**30 elements, got shape {shape}"
        )
    if not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        raise ValueError(f"groups must divide the {shape[0]} output channels, got {groups!r}")
    if shape[-1] * groups != channels:
        raise ValueError(
            f"weight of shape {shape}, read as [Co, *kernel, Ci / groups] with groups={groups}, "
            f"takes {shape[-1] * groups} channels but x has {channels}"
        )
    return shape[1:-1]


def convolve_along(step: Step, rows: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The output's features, for a weight that `checked_kernel` has passed."""
    if epilogue.bias is not None or not epilogue.only_biases:
        _check_parts(epilogue, step.domain.sites.rows, weight.shape[0], rows.device)
    if rows.dtype != (dtype := product_dtype(rows)):
        rows = rows.to(dtype)
    if isinstance(step.book, Route):
        return convolve_traced(rows, weight, step.book, epilogue)
    return convolve(rows, weight, step.book, step.to_fine, epilogue)


def multiply_rows(rows: Tensor, matrix: Tensor, epilogue: Epilogue) -> Tensor:
    """The epilogue of rows @ matrix, which needs no sites."""
    if epilogue.only_biases:
        return multiply(rows, matrix, epilogue.bias, "relu" if epilogue.relu else None, True)
    _check_parts(epilogue, rows.shape[0], matrix.shape[1], rows.device)
    is_ready = (rows.dtype, rows.device) == (matrix.dtype, matrix.device)
    if torch.is_grad_enabled() or is_watched() or not is_ready or rows.dtype != product_dtype(rows):
        out = multiply(rows, matrix, None, None, True)
        return epilogue.apply(out).to(out.dtype)
    return product(rows, matrix, epilogue.contiguous(), sparse=True)


def _check_parts(epilogue: Epilogue, rows: int, outputs: int, device: torch.device) -> None:
    for name, part in zip(PARTS, epilogue[:6], strict=True):
        if part is not None:
            check_floats(name, part, device)
            shape = (rows, outputs) if name == "residual" else (outputs,)
            if part.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(part.shape)}")
