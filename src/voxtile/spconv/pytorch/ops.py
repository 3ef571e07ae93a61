"""Output sizes."""

from collections.abc import Sequence

from voxtile.sparse.geometry import Geometry
from voxtile.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, dilation)
    return list(geometry.coarse_shape(input_size))


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """spconv leaves the dilation out of this size, which crops dilated results."""
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, 1)
    return list(geometry.fine_shape(input_size, output_padding))
