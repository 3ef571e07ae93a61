"""The public sparse convolutions: they check their arguments and find the rulebook."""

from typing import TypedDict, Unpack

from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.epilogue import Epilogue
from voxtile.runtime.compiling import traceable, untraced
from voxtile.sparse.conv.running import run_strided, run_submanifold, run_transposed
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.tensor import SparseTensor, check_sparse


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
    return run_submanifold(x, weight, Epilogue(bias, **fused), groups, dilation)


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
    return run_strided(x, weight, Epilogue(bias, **fused), groups, (stride, padding, dilation))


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
    return run_transposed(
        x,
        weight,
        Epilogue(bias, **fused),
        groups,
        (stride, padding, dilation),
        onto,
        output_padding,
    )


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
