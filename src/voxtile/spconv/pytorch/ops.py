"""Output sizes."""

from collections.abc import Sequence

from voxtile.arguments import integers
from voxtile.sparse.geometry import Geometry
from voxtile.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, dilation)
    return list(geometry.far_grid((1, *integers("input_size", input_size)))[1:])


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, dilation)
    extra = extra_cells(geometry, integers("output_padding", output_padding))
    return list(geometry.far_grid((1, *integers("input_size", input_size)), extra)[1:])


def extra_cells(geometry: Geometry, output_padding: Sizes) -> tuple[int, ...]:
    """spconv leaves the dilation out of a transposed size, which crops dilated results."""
    axes = zip(output_padding, geometry.kernel, geometry.dilation, strict=True)
    return tuple([extra - (d - 1) * (k - 1) for extra, k, d in axes])
