"""Aligning copies of operands, made by the pad kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.gemm.matrices import Layout, Matrix, aligned_length
from voxtile.padding.launches import Launch, pad_launch
from voxtile.runtime.indexing import VECTOR_BYTES


class Operand(NamedTuple):
    """A matrix as a product will see it, and the launch that makes it so, if it is a copy."""

    matrix: Matrix
    copy: Launch | None = None

    def of(self, tensor: Tensor) -> Tensor:
        if self.copy is None:
            return tensor
        out = tensor.new_empty_strided(self.matrix.shape, self.matrix.strides)
        self.copy.variant.launch(self.copy.programs, (out, tensor, None, None, 0))
        return out


def resized(
    source: Matrix, dtype: torch.dtype, by_columns: bool, rows: int, columns: int
) -> Operand:
    """A dense copy, cropped or filled with zeros to the given size."""
    if by_columns:
        flipped, copy = resized(source.transposed(), dtype, False, columns, rows)
        return Operand(flipped.transposed(), copy)
    amounts = 0, columns - source.shape[-1], 0, rows - source.shape[-2]
    # With two more axes in front, no batch of matrices looks channels-last.
    shape, strides = (1, 1, *source.shape), (0, 0, *source.strides)
    copy = pad_launch(shape, strides, dtype, source.aligned, amounts, ("constant",) * 2, None)
    return Operand(Matrix.dense(*source.shape[:-2], rows, columns), copy)


def widened(source: Matrix, dtype: torch.dtype, wanted: Layout | None = None) -> Operand:
    """`source` in a wide layout: the one wanted, or else the nearest."""
    vector = VECTOR_BYTES // dtype.itemsize
    layout = source.layout(vector)
    if layout.is_wide and wanted in (None, layout):
        return Operand(source)
    rows, columns = source.shape[-2:]
    if (layout if wanted is None else wanted).by_columns:
        return resized(source, dtype, True, aligned_length(rows, vector), columns)
    return resized(source, dtype, False, rows, aligned_length(columns, vector))
