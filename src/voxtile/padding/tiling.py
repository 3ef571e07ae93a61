"""How the kernels walk a dense target: which axes merge, and what a tile covers.

The outer axes number the target's rows, and the inner axes its columns. A thread holds the same
few columns of several rows, so it works out each column's source once for all of them.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from voxtile.padding.geometry import Axis, Borders
from voxtile.runtime.indexing import INT32_LIMIT, VECTOR_BYTES, Divisor, ceil_div, divisor

Rule = IntEnum("Rule", "plain constant replicate mirror circular")


class Config(NamedTuple):
    rows: int
    columns: int
    store: int  # columns that a thread stores at once
    own: int  # adjacent columns that a thread loads
    warps: int


def config(kind: str, itemsize: int, backward: bool) -> Config:
    """The tile for whole "vectors", for several "rows", or for one "flat" range of elements."""
    if kind == "vectors":
        return Config(1, 128, 1, 1, 2)
    if kind == "rows":
        return (
            Config(8, 256, 4, 4, 2)
            if backward
            else Config(4, 512, 8, 8, 2)
            if itemsize < 4
            else Config(4, 256, 4, 4, 2)
        )
    return Config(1, 1024, 8, 8, 4) if itemsize < 4 else Config(1, 512, 4, 4, 4)


SECTOR_BYTES = 32
LEAST_ELEMENTS_FOR_ROWS = 2**20  # smaller targets need all the programs they can get
LEAST_TILES_IN_A_ROW = 16
MOST_TILES_IN_A_PROGRAM = 4
LEAST_PROGRAMS = 2**14
ROW_BIAS = 0.1


class Source(NamedTuple):
    """An axis, with the strides of the tensors that are read along it."""

    axis: Axis
    stride: int
    history_stride: int = 0
    joined: bool = False

    def absorbs(self, inner: "Source") -> bool:
        """Whether both axes read like one: the outer moves the inner's elements as a block."""
        length = inner.axis.length
        return (
            inner.axis.is_plain
            and self.axis.mode in ("constant", "circular")
            and not (self.joined or inner.joined)
            and self.stride == length * inner.stride
            and self.history_stride == length * inner.history_stride
        )


class KernelAxis(NamedTuple):
    size: Divisor  # of the target
    stride: int
    history_stride: int
    length: int
    before: int
    padded: int
    period: Divisor
    phase: int  # where in a period the output starts
    turn: int  # a mirror shows input index i at phases i and turn - i
    borders: Borders


class Walk(NamedTuple):
    rows: int
    columns: int
    last_columns: int  # of the last row
    tiles_in_a_row: Divisor
    # Rows that lie `spacing` apart start at the same place within `grain` elements.
    grain: int
    spacing: int
    height: int  # rows that one program covers
    history_length: int


class Plan(NamedTuple):
    programs: int
    walk: Walk
    axes: tuple[KernelAxis, ...]
    constants: dict[str, Any]


def _merged(sources: Sequence[Source]) -> list[Source]:
    """The fewest axes that read alike. The outermost is plain, so batch size 1 is no new class."""
    merged: list[Source] = []
    for source in sources:
        if source.axis.is_plain and source.axis.length == 1 and not source.joined:
            continue
        if merged and source.absorbs(inner := merged[-1]):
            mode, *extents = source.axis
            merged[-1] = inner._replace(axis=Axis(mode, *(e * inner.axis.length for e in extents)))
        else:
            merged.append(source)
    if not merged or not merged[-1].axis.is_plain or merged[-1].joined:
        merged.append(Source(Axis("constant", 1), 0))
    return merged


def _in_vectors(sources: list[Source], run: int, has_history: bool) -> list[Source] | None:
    """The axes counted in vectors of `run` elements, if all sources lie in aligned vectors."""
    (mode, *extents), stride, history_stride, joined = sources[0]
    strides = [stride for source in sources[1:] for stride in source[1:3]]
    if mode not in ("constant", "circular") or joined or math.gcd(run, *extents, *strides) < run:
        return None
    if stride != 1 or history_stride != has_history:
        return None
    outer = [Source(axis, a // run, b // run, joined) for axis, a, b, joined in sources[1:]]
    return [Source(Axis(mode, *(e // run for e in extents)), stride, history_stride), *outer]


def _spacing(columns: int, grain: int) -> int:
    return grain // math.gcd(columns, grain)


def _usage(rows: int, columns: int, tile: Config, grain: int) -> float:
    """The share of the tiles' elements that lie in the target."""
    group = tile.rows * _spacing(columns, grain)
    tiles = ceil_div(columns + grain - math.gcd(columns, grain), tile.columns)
    return rows * columns / (ceil_div(rows, group) * group * tiles * tile.columns)


def _long_row_axes(sizes: list[int], tile: Config) -> int:
    """The fewest axes that make rows of many tiles."""
    wanted = LEAST_TILES_IN_A_ROW * tile.columns
    return next((n for n in range(1, len(sizes)) if math.prod(sizes[:n]) >= wanted), len(sizes))


def _column_axes(sources: list[Source], sizes: list[int], tile: Config, backward: bool) -> int:
    """How many axes should number the columns, or 0 if tiles of one row would be faster."""
    single_row_axes = _long_row_axes(sizes, config("flat", 2, backward))
    best, best_worth = 0, (0.8 if backward else 1.5) / single_row_axes
    for count in range(len(sizes) - 1, 0, -1):
        columns = math.prod(sizes[:count])
        worth = _usage(math.prod(sizes[count:]), columns, tile, tile.store)
        if backward and not sources[count].axis.is_plain:  # a border row holds up its whole tile
            size, span = sizes[count], tile.rows * _spacing(columns, tile.store)
            worth *= (size + 2) / (size + min(size, span))
        if worth > best_worth + (ROW_BIAS if best else 0):
            best, best_worth = count, worth
    return best


def _kernel_axis(source: Source, size: int, long: bool) -> KernelAxis:
    axis, period = source.axis, source.axis.period
    phase = -(max(axis.before, 0) if axis.mode == "circular" else axis.before) % period
    turn = period - (axis.mode == "symmetric")
    extents = axis.length, axis.before, axis.size
    return KernelAxis(
        divisor(size, long),
        *source[1:3],
        *extents,
        divisor(period, long),
        phase,
        turn,
        axis.borders,
    )


def _rule(axis: Axis) -> int:
    return int(Rule["plain" if axis.is_plain else "mirror" if axis.mirrors else axis.mode])


def plan(
    sources: Sequence[Source], itemsize: int, aligned: bool, history_length: int, backward: bool
) -> Plan:
    """The launch for a target that is not empty. `sources` come innermost first."""
    sources, run = _merged(sources), VECTOR_BYTES // itemsize
    vectors = _in_vectors(sources, run, history_length > 0) if aligned else None
    sources, run = (vectors, run) if vectors else (sources, 1)
    sizes = [source.axis.length if backward else source.axis.size for source in sources]
    total = math.prod(sizes)

    column_axes, tile, ragged = 0, config("rows", itemsize, backward), False
    if not vectors and total >= LEAST_ELEMENTS_FOR_ROWS:
        inner, wanted = total // sizes[-1], LEAST_TILES_IN_A_ROW * tile.columns
        if inner < wanted:  # join several short rows into one
            fold = ceil_div(wanted, inner * SECTOR_BYTES) * SECTOR_BYTES
            _, stride, history_stride, _ = sources[-1]
            sizes[-1:] = fold, ceil_div(sizes[-1], fold)
            sources.append(
                Source(Axis("constant", sizes[-1]), stride * fold, history_stride * fold)
            )
            column_axes, ragged = len(sizes) - 1, True
        else:
            column_axes = _column_axes(sources, sizes, tile, backward)
    if not column_axes:
        column_axes, tile = len(sizes), config("vectors" if vectors else "flat", itemsize, backward)
        if not vectors and total >= LEAST_ELEMENTS_FOR_ROWS:
            column_axes = _long_row_axes(sizes, tile)
    rows, columns = math.prod(sizes[column_axes:]), math.prod(sizes[:column_axes])

    grain = SECTOR_BYTES // itemsize if column_axes < len(sizes) else 1
    while grain > tile.store and _usage(rows, columns, tile, grain) < 0.9:
        grain //= 2
    spacing = _spacing(columns, grain)
    across = ceil_div(columns + grain - math.gcd(columns, grain), tile.columns)
    stacked = total // (tile.rows * tile.columns * LEAST_PROGRAMS)
    height = tile.rows * (min(max(stacked, 1), MOST_TILES_IN_A_PROGRAM) if tile.rows > 1 else 1)
    reaches = [
        (source.axis.size if backward else source.axis.length) * max(source[1:3])
        for source in sources[:column_axes]
    ]
    extents = [max(s.axis.size, s.axis.period, s.axis.length, *s[1:3]) for s in sources]
    long = max(rows, columns, sum(reaches), *extents) >= INT32_LIMIT

    last_columns = total - (rows - 1) * columns
    steps = divisor(across, long), grain, spacing, height
    constants = {
        "RULES": tuple(_rule(source.axis) for source in sources),
        "COLUMN_AXES": column_axes,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "STORE": tile.store,
        "OWN": tile.own,
        "RUN": run,
        "RAGGED": ragged,
        "LONG": long,
        "num_warps": tile.warps,
    }
    if not backward:
        constants["JOINED"] = next((i for i, source in enumerate(sources) if source.joined), -1)
    return Plan(
        across * ceil_div(rows, height * spacing) * spacing,
        Walk(rows, columns, last_columns, *steps, history_length),
        tuple(_kernel_axis(*axis, long) for axis in zip(sources, sizes, strict=True)),
        constants,
    )
