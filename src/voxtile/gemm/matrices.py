"""How the operands of a product lie in memory, as the host sees it."""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

from voxtile.gemm.tile_padding import TilePadding
from voxtile.runtime.indexing import (
    INT32_LIMIT,
    VECTOR_BYTES,
    StridedAxis,
    divisor,
    merged_axes,
    round_up,
)

Shape = tuple[int, ...]
Facts = tuple[Shape, Shape, bool] | None
# One plan serves a sparse tensor whatever its row count. No tile divides this, so rows are masked.
USUAL_ROWS = 100_001
TALLEST_TILE = 128
LONGEST_STEP = 2048  # rows or columns between the corners of a tile


class Layout(IntEnum):
    """What a kernel knows of a matrix. A wide one's rows or columns are whole, aligned loads."""

    strided = 0
    rows = 1
    columns = 2
    wide_rows = 3
    wide_columns = 4
    # Addends that broadcast:
    one_row = 5
    one_wide_row = 6
    one_column = 7

    @property
    def is_wide(self) -> bool:
        return self in (Layout.wide_rows, Layout.wide_columns)

    @property
    def by_columns(self) -> bool:
        return self in (Layout.columns, Layout.wide_columns)

    @property
    def widened(self) -> "Layout":
        """The wide layout that is the cheapest copy away."""
        return Layout.wide_columns if self.by_columns else Layout.wide_rows


def aligned_length(length: int, vector: int) -> int:
    """Of a line in an aligning copy. Whole cache lines gain up to 20%, so long ones get those."""
    if length % vector == 0:
        return length
    return round_up(length, vector * 8 if length >= vector * 120 else vector)


class Matrix(NamedTuple):
    """All that a plan may depend on in a tensor. Leading axes are its batch."""

    shape: Shape
    strides: Shape
    aligned: bool  # its first element

    @staticmethod
    def dense(*shape: int) -> "Matrix":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Matrix(shape, strides, True)

    @staticmethod
    def ordered(shape: Shape, by_columns: bool) -> "Matrix":
        """A dense one that lies by rows or by columns."""
        *batch, rows, columns = shape
        if by_columns:
            return Matrix.dense(*batch, columns, rows).transposed()
        return Matrix.dense(*shape)

    def steps(self, rank: int) -> Shape:
        """The strides once it is broadcast to `rank` axes."""
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)

    def transposed(self) -> "Matrix":
        spare = max(2 - len(self.shape), 0)
        *batch, rows, columns = (1,) * spare + self.shape
        *outer, down, across = (0,) * spare + self.strides
        return Matrix((*batch, columns, rows), (*outer, across, down), self.aligned)

    def layout(self, vector: int) -> Layout:
        """As an operand, for loads of `vector` elements."""
        *batch, down, across = self.steps(2)
        if across != 1 and down != 1:
            return Layout.strided
        pitch, length = (down, self.shape[-1]) if across == 1 else (across, self.shape[-2])
        if self.aligned and math.gcd(vector, pitch, length, *batch) == vector:
            return Layout.wide_rows if across == 1 else Layout.wide_columns
        return Layout.rows if across == 1 else Layout.columns

    def addend_layout(self, vector: int) -> Layout:
        down, across = self.steps(2)[-2:]
        layout = self.layout(vector)
        if down == 0:
            return Layout.one_wide_row if layout.is_wide else Layout.one_row
        return Layout.one_column if across == 0 else layout


def lies_by_columns(strides: Shape) -> bool:
    return len(strides) >= 2 and strides[-2] == 1 and strides[-1] != 1


def facts(tensor: Tensor | None, any_rows: bool = False) -> Facts:
    """The fields of a `Matrix`, as a plain tuple, which is quicker to make."""
    if tensor is None:
        return None
    shape = (USUAL_ROWS, tensor.shape[1]) if any_rows else tensor.shape
    return shape, tensor.stride(), tensor.data_ptr() % VECTOR_BYTES == 0


def coarse(size: int) -> int:
    """A multiple of 16 that is up to 3% less."""
    return size - size % max(1 << size.bit_length() >> 6, 16)


def typical_rows(rows: int) -> int:
    """One count for many near it. The same tiles divide it, so it needs the same masks."""
    if rows <= TALLEST_TILE:
        return rows
    return coarse(rows) | math.gcd(rows, TALLEST_TILE) % TALLEST_TILE


def with_typical_rows(a: Any, weights: Sequence[Any], addends: Sequence[Any]) -> Facts:
    """The facts of A, with its typical rows if nothing else depends on their number."""
    shape, strides, aligned = a
    is_free = len(shape) == 2 and strides[1] == 1 and shape[1] > 1
    for weight in weights:
        is_free = is_free and weight is not None and len(weight[0]) == 2
    for addend in addends:
        is_free = is_free and (addend is None or len(addend[0]) < 2)
    return (typical_rows(shape[0]), shape[1]) if is_free else shape, strides, aligned


def matrix(known: Facts) -> Any:
    return known and Matrix(tuple(known[0]), *known[1:])


def batch_of(*matrices: Matrix | None) -> Shape:
    shapes = [m.shape[:-2][::-1] for m in matrices if m is not None]
    return tuple(map(max, zip_longest(*shapes, fillvalue=1)))[::-1]


class Addressing(NamedTuple):
    """What `loading.open_matrix` needs to find each of a kernel's matrices."""

    batch: tuple[StridedAxis, ...]
    steps: tuple[tuple[int, int], ...]  # each matrix's row stride and column stride
    layouts: tuple[int, ...]
    long: bool

    def constants(self, padding: TilePadding) -> dict[str, Any]:
        return {
            "LAYOUTS": self.layouts,
            "TILES": padding.tiles,
            "MASKS": padding.flags,
            "LONG": self.long,
        }


def addressing(
    batch: Shape, vector: int, whole: Sequence[Matrix | None], addends: Sequence[Matrix | None]
) -> Addressing:
    """The output comes first, and the addends last. Absent matrices keep their places."""
    layouts = [0 if m is None else int(m.layout(vector)) for m in whole]
    layouts += [0 if m is None else int(m.addend_layout(vector)) for m in addends]
    matrices, rank = [*whole, *addends], len(batch) + 2
    strides = [(0,) * rank if m is None else m.steps(rank) for m in matrices]
    merged = merged_axes(batch, tuple(each[:-2] for each in strides))
    merged = merged or [[1] + [0] * len(matrices)]
    steps = tuple((each[-2], each[-1]) for each in strides)
    reach = sum(size * max(each) for size, *each in merged)
    sizes = [size for m in matrices if m is not None for size in m.shape]
    long = max(reach, LONGEST_STEP * max(map(max, steps)), *sizes) >= INT32_LIMIT
    axes = tuple(StridedAxis(divisor(size, long), tuple(each)) for size, *each in merged)
    return Addressing(axes, steps, tuple(layouts), long)
