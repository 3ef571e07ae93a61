"""Output sizes."""

from collections.abc import Sequence
from functools import lru_cache

from voxtile.arguments import integers
from voxtile.sparse.geometry import Geometry
from voxtile.spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, dilation)
    return list(geometry.coarse_shape(integers("input_size", input_size)))


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    geometry = Geometry.of(len(input_size), kernel_size, stride, padding, dilation)
    sizes = integers("input_size", input_size), integers("output_padding", output_padding)
    return list(transposed_shape(geometry, *sizes))


@lru_cache(maxsize=1024)
def transposed_shape(
    geometry: Geometry, shape: tuple[int, ...], extra: tuple[int, ...]
) -> tuple[int, ...]:
    """spconv leaves the dilation out of this size, which crops dilated results."""
    return geometry._replace(dilation=(1,) * len(shape)).fine_shape(shape, extra)
