"""The public sparse convolutions: they check their arguments and find the rulebook."""

from typing import TypedDict, Unpack

import torch
from torch import Tensor

from voxtile.arguments import PerAxis, per_axis
from voxtile.dtypes import FLOATS
from voxtile.epilogue import Epilogue
from voxtile.runtime.compiling import untraced
from voxtile.runtime.device import product_dtype
from voxtile.sparse.conv.autograd import convolve
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.tensor import SparseTensor

MAX_WEIGHT_ELEMENTS = 2**30


class Fused(TypedDict, total=False):
    """Keywords of every convolution: relu((conv + bias) * scale + shift + residual)."""

    scale: Tensor | None  # [Co]
    shift: Tensor | None  # [Co]
    residual: Tensor | None  # [output rows, Co]
    relu: bool


@untraced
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
    kernel = _kernel_size(x, weight, groups)
    book = x.domain.submanifold(Geometry.centred(len(kernel), kernel, dilation))
    return _run(x, weight, book, x.domain, False, groups, Epilogue(bias, **fused))


@untraced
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
    kernel = _kernel_size(x, weight, groups)
    book, domain = x.domain.coarser(Geometry.of(len(kernel), kernel, stride, padding, dilation))
    return _run(x, weight, book, domain, False, groups, Epilogue(bias, **fused))


@untraced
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
    kernel = _kernel_size(x, weight, groups)
    geometry = Geometry.of(len(kernel), kernel, stride, padding, dilation)
    extra = per_axis("output_padding", output_padding, len(kernel))
    if min(extra) < 0 or (onto is not None and any(extra)):
        raise ValueError(f"output_padding must be 0 or more, and 0 with onto, got {extra}")
    if onto is None:
        book, domain = x.domain.finer(geometry, extra)
    else:
        _check_onto(x, onto, geometry)
        book, domain = onto.domain.joining(x.domain, geometry), onto.domain
    return _run(x, weight, book, domain, True, groups, Epilogue(bias, **fused))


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
    _check_sparse("x", x)
    ndim = len(x.shape)
    geometry = Geometry.of(ndim, kernel_size, stride, padding, dilation)
    if not submanifold:
        return x.domain.coarser(geometry)[0]
    centred = Geometry.centred(ndim, kernel_size, dilation)
    if max(geometry.stride) > 1 or (any(geometry.padding) and geometry != centred):
        raise ValueError(
            f"a submanifold rulebook has stride 1 and padding {centred.padding}, "
            f"got stride {stride} and padding {padding}"
        )
    return x.domain.submanifold(centred)


def _check_sparse(name: str, value: SparseTensor) -> None:
    if not isinstance(value, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(value).__name__}")


def _check_operand(name: str, value: Tensor, device: torch.device) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device} but x is on {device}")


def _kernel_size(x: SparseTensor, weight: Tensor, groups: int) -> tuple[int, ...]:
    """The kernel size of a weight that suits `x`."""
    _check_sparse("x", x)
    features = x.features
    _check_operand("x.features", features, features.device)
    _check_operand("weight", weight, features.device)
    shape = tuple(weight.shape)
    if len(shape) != len(x.shape) + 2 or not 0 < weight.numel() <= MAX_WEIGHT_ELEMENTS:
        raise ValueError(
            f"weight must be [Co, *kernel, Ci] with {len(x.shape)} kernel axes "
            f"and 1 to 2**30 elements, got shape {shape}"
        )
    if not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        raise ValueError(f"groups must divide the {shape[0]} output channels, got {groups!r}")
    if shape[-1] * groups != features.shape[1]:
        raise ValueError(
            f"weight of shape {shape}, read as [Co, *kernel, Ci / groups] with groups={groups}, "
            f"takes {shape[-1] * groups} channels but x has {features.shape[1]}"
        )
    if weight.dtype != features.dtype and product_dtype(weight) != product_dtype(features):
        raise TypeError(f"weight is {weight.dtype} but x.features is {features.dtype}")
    return shape[1:-1]


def _check_onto(x: SparseTensor, onto: SparseTensor, geometry: Geometry) -> None:
    _check_sparse("onto", onto)
    if onto.device != x.device:
        raise ValueError(f"onto is on {onto.device} but x is on {x.device}")
    if onto.batch_size != x.batch_size:
        raise ValueError(f"onto has batch_size {onto.batch_size} but x has {x.batch_size}")
    if len(onto.shape) != len(x.shape) or geometry.coarse_shape(onto.shape) != x.shape:
        raise ValueError(
            f"a convolution of onto (shape {onto.shape}) with {geometry} "
            f"does not give the shape of x, {x.shape}"
        )


def _run(
    x: SparseTensor,
    weight: Tensor,
    book: Rulebook,
    domain: Domain,
    to_fine: bool,
    groups: int,
    epilogue: Epilogue,
) -> SparseTensor:
    rows = x.features.to(product_dtype(x.features))
    for name, part in zip(Epilogue._fields[:4], epilogue[:4], strict=True):
        if part is not None:
            _check_operand(name, part, rows.device)
            shape = (len(domain.sites.coords),) * (name == "residual") + (len(weight),)
            if part.shape != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(part.shape)}")
    if groups == 1:
        return SparseTensor.on(domain, convolve(rows, weight, book, to_fine, epilogue))
    chunks = zip(rows.chunk(groups, 1), weight.chunk(groups), strict=True)
    out = torch.cat([convolve(*chunk, book, to_fine, Epilogue()) for chunk in chunks], dim=1)
    return SparseTensor.on(domain, epilogue.apply(out).to(rows.dtype))
