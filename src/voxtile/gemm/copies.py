"""Aligning copies of operands, made by the pad kernel."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.gemm.matrices import Layout, Matrix, Shape, aligned_length
from voxtile.padding.launches import Launch, pad_launch
from voxtile.runtime.indexing import VECTOR_BYTES


class Copy(NamedTuple):
    """A dense copy that crops or fills with zeros. It suits any size that a plan serves."""

    source: Matrix
    dtype: torch.dtype
    by_columns: bool
    added: tuple[int, int]  # rows and columns

    def result(self, shape: Shape) -> Matrix:
        *batch, rows, columns = shape
        rows, columns = rows + self.added[0], columns + self.added[1]
        return Matrix.ordered((*batch, rows, columns), self.by_columns)


@lru_cache(maxsize=1024)
def _launch(copy: Copy, shape: Shape) -> tuple[Matrix, Launch]:
    source, (rows, columns) = copy.source._replace(shape=tuple(shape)), copy.added
    if copy.by_columns:
        source, rows, columns = source.transposed(), columns, rows
    # With two more axes in front, no batch of matrices looks channels-last.
    placed = (1, 1, *source.shape), (0, 0, *source.strides), copy.dtype, source.aligned
    launch = pad_launch(*placed, (0, columns, 0, rows), ("constant",) * 2, None)
    assert launch is not None, "no plan is made for an empty product"
    return copy.result(shape), launch


class Operand(NamedTuple):
    """A matrix as a product will see it, and the copy that makes it so, if there is one."""

    matrix: Matrix
    copy: Copy | None = None

    def of(self, tensor: Tensor) -> Tensor:
        if self.copy is None:
            return tensor
        result, launch = _launch(self.copy, tensor.shape)
        out = tensor.new_empty_strided(result.shape, result.strides)
        launch.variant.launch(launch.programs, (out, tensor, None, None, 0))
        return out


def resized(
    source: Matrix, dtype: torch.dtype, by_columns: bool, rows: int, columns: int
) -> Operand:
    copy = Copy(source, dtype, by_columns, (rows - source.shape[-2], columns - source.shape[-1]))
    return Operand(copy.result(source.shape), copy)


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
