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
    own: int  # adjacent columns that a thread loads, or 0 if adjacent threads load adjacent rows
    warps: int
    # Left to itself, ptxas saves registers by waiting for each load before it starts the next.
    registers: int = 128


# These won sweeps on an H100 over the shapes in benchmarks/pad_cases.py.
VECTORS = Config(1, 128, 1, 1, 2)
SMALL = Config(1, 512, 4, 4, 4)
ONE_ROW = Config(1, 1024, 4, 4, 2)
MANY_LOOPS = Config(1, 256, 4, 4, 1)
TRANSPOSED = Config(64, 64, 1, 0, 4)
FORWARD_ROWS = Config(4, 512, 8, 8, 2, 255)
BACKWARD_ROWS = Config(8, 128, 4, 4, 1)

SECTOR_BYTES = 32
LEAST_ELEMENTS_FOR_ROWS = 2**20  # smaller targets need all the programs they can get
LEAST_TILES_IN_A_ROW = 16
MOST_LOOPS = 5  # with more, the state of several rows no longer fits in registers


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


class Cycle(NamedTuple):
    period: Divisor
    phase: int  # where in a period the output starts
    turn: int  # a mirror shows input index i at phases i and turn - i


class KernelAxis(NamedTuple):
    size: Divisor  # of the target
    stride: int
    history_stride: int
    length: int
    before: int
    padded: int
    # Each integer adds to a launch's host time, so these are 0 where the rule needs none.
    cycle: Cycle | int
    borders: Borders | int


class Walk(NamedTuple):
    rows: int
    columns: int
    last_columns: int  # of the last row
    tiles_in_a_row: Divisor
    # Rows that lie `spacing` apart start at the same place within `grain` elements.
    grain: int
    spacing: int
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


class _Split(NamedTuple):
    tile: Config
    column_axes: int
    fold: int = 0  # if not 0, this much of the outermost axis goes into each row


def _spacing(columns: int, grain: int, tile: Config) -> int:
    return grain // math.gcd(columns, grain) if tile.rows > 1 else 1


def _tiles_in_a_row(columns: int, grain: int, tile: Config) -> int:
    return ceil_div(columns + grain - math.gcd(columns, grain), tile.columns)


def _programs(rows: int, columns: int, grain: int, tile: Config) -> int:
    spacing = _spacing(columns, grain, tile)
    return ceil_div(rows, tile.rows * spacing) * spacing * _tiles_in_a_row(columns, grain, tile)


def _usage(rows: int, columns: int, grain: int, tile: Config) -> float:
    """The share of the tiles' elements that lie in the target."""
    return rows * columns / (_programs(rows, columns, grain, tile) * tile.rows * tile.columns)


def _split(sources: list[Source], sizes: list[int], itemsize: int, backward: bool) -> _Split:
    """The tile for elements that are loaded one by one, and which axes number its columns."""
    if math.prod(sizes) < LEAST_ELEMENTS_FOR_ROWS:
        return _Split(SMALL, len(sizes))
    if sources[0].stride * itemsize >= SECTOR_BYTES:  # a transposed view
        for count, source in enumerate(sources):
            if source.stride == 1 and sizes[count] >= 16:
                return _Split(TRANSPOSED, count)

    if backward and sum(_rule(source.axis) >= Rule.replicate for source in sources) > MOST_LOOPS:
        fits = (n for n in range(1, len(sizes)) if math.prod(sizes[:n]) >= 4 * MANY_LOOPS.columns)
        return _Split(MANY_LOOPS, next(fits, len(sizes)))

    tile = BACKWARD_ROWS if backward else FORWARD_ROWS
    inner = math.prod(sizes[:-1])
    if inner < LEAST_TILES_IN_A_ROW * tile.columns and len(sizes) > 1:
        folds = ceil_div(LEAST_TILES_IN_A_ROW * tile.columns, inner * SECTOR_BYTES)
        return _Split(tile, len(sizes), folds * SECTOR_BYTES)

    # Tiles of one row work out every axis of a row for each element, so they suit few axes.
    wanted = LEAST_TILES_IN_A_ROW * ONE_ROW.columns
    few = next((n for n in range(1, len(sizes)) if math.prod(sizes[:n]) >= wanted), len(sizes))
    best, least_worth = _Split(ONE_ROW, few), (0.8 if backward else 1.5) / few
    for count in range(len(sizes) - 1, 0, -1):
        columns = math.prod(sizes[:count])
        worth = _usage(math.prod(sizes[count:]), columns, tile.store, tile)
        if backward and not sources[count].axis.is_plain:  # a border row holds up its whole tile
            size, span = sizes[count], tile.rows * _spacing(columns, tile.store, tile)
            worth *= (size + 2) / (size + min(size, span))
        if worth > least_worth:
            best, least_worth = _Split(tile, count), worth + 0.1  # each choice is one more compile
    return best


def _rule(axis: Axis) -> Rule:
    return Rule["plain" if axis.is_plain else "mirror" if axis.mirrors else axis.mode]


def _kernel_axis(source: Source, size: int, long: bool, backward: bool) -> KernelAxis:
    axis = source.axis
    cycle: Cycle | int = 0
    if _rule(axis) >= Rule.mirror:
        phase = -(axis.before if axis.mirrors else max(axis.before, 0)) % axis.period
        cycle = Cycle(divisor(axis.period, long), phase, axis.period - (axis.mode == "symmetric"))
    borders = axis.borders if backward and _rule(axis) >= Rule.replicate else 0
    strides, extents = source[1:3], (axis.length, axis.before, axis.size)
    return KernelAxis(divisor(size, long), *strides, *extents, cycle, borders)


def _busy_axes(sources: list[Source], tile: Config) -> int:
    """How many inner axes to treat as if every tile met their borders."""
    if tile == ONE_ROW and sources[0].axis.length >= LEAST_TILES_IN_A_ROW * tile.columns:
        return 0
    if tile != BACKWARD_ROWS:
        return len(sources)
    looping = (n for n, source in enumerate(sources, 1) if _rule(source.axis) >= Rule.replicate)
    return next(looping, 0)


def _needs_int64(sources: list[Source], column_axes: int, backward: bool) -> bool:
    """Row offsets are always int64, but indices and column offsets only where they must be."""
    reach = sum(
        (source.axis.size if backward else source.axis.length) * max(source[1:3])
        for source in sources[:column_axes]
    )
    extents = (max(s.axis.size, s.axis.period, s.axis.length, *s[1:3]) for s in sources)
    return max(reach, *extents) >= INT32_LIMIT


def plan(
    sources: Sequence[Source], itemsize: int, aligned: bool, history_length: int, backward: bool
) -> Plan:
    """The launch for a target that is not empty. `sources` come innermost first."""
    sources, run = _merged(sources), VECTOR_BYTES // itemsize
    vectors = _in_vectors(sources, run, history_length > 0) if aligned else None
    sources, run = (vectors, run) if vectors else (sources, 1)
    sizes = [source.axis.length if backward else source.axis.size for source in sources]
    total = math.prod(sizes)
    if vectors:
        tile, column_axes, fold = _Split(VECTORS, len(sizes))
    else:
        tile, column_axes, fold = _split(sources, sizes, itemsize, backward)
    if fold:
        _, stride, history_stride, _ = sources[-1]
        sizes[-1:] = fold, ceil_div(sizes[-1], fold)
        sources.append(Source(Axis("constant", sizes[-1]), stride * fold, history_stride * fold))
    rows, columns = math.prod(sizes[column_axes:]), math.prod(sizes[:column_axes])
    long = max(rows, columns) >= INT32_LIMIT or _needs_int64(sources, column_axes, backward)

    # Stores that fill whole sectors gain 3%, if the rows can be grouped for it.
    grain = max(SECTOR_BYTES // itemsize, tile.store) if rows > 1 and tile.own else tile.store
    while grain > tile.store and _usage(rows, columns, grain, tile) < 0.9:
        grain //= 2
    across = divisor(_tiles_in_a_row(columns, grain, tile), long)
    steps = across, grain, _spacing(columns, grain, tile)
    constants = {
        "RULES": tuple(int(_rule(source.axis)) for source in sources),
        "COLUMN_AXES": column_axes,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "STORE": tile.store,
        "OWN": tile.own,
        "RUN": run,
        "RAGGED": fold > 0,
        "LONG": long,
        "num_warps": tile.warps,
        "maxnreg": tile.registers,
    }
    if backward:
        constants["BUSY_AXES"] = _busy_axes(sources, tile)
    else:
        constants["JOINED"] = next((i for i, source in enumerate(sources) if source.joined), -1)
    return Plan(
        _programs(rows, columns, grain, tile),
        Walk(rows, columns, total - (rows - 1) * columns, *steps, history_length),
        tuple(_kernel_axis(*axis, long, backward) for axis in zip(sources, sizes, strict=True)),
        constants,
    )
