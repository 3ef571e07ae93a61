"""The sizes and constants that a padding kernel is launched with."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from voxtile.padding import tiling
from voxtile.padding.geometry import Axis, Borders, Rule
from voxtile.padding.merging import Source, in_vectors, merge_axes
from voxtile.runtime.indexing import INT32_LIMIT, VECTOR_BYTES, Divisor, ceil_div, divisor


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


def _kernel_axis(source: Source, size: int, long: bool, backward: bool) -> KernelAxis:
    axis = source.axis
    cycle: Cycle | int = 0
    if axis.rule >= Rule.mirror:
        phase = -(axis.before if axis.mirrors else max(axis.before, 0)) % axis.period
        cycle = Cycle(divisor(axis.period, long), phase, axis.period - (axis.mode == "symmetric"))
    borders = axis.borders if backward and axis.repeats else 0
    strides, extents = source[1:3], (axis.length, axis.before, axis.size)
    return KernelAxis(divisor(size, long), *strides, *extents, cycle, borders)


def _needs_int64(sources: list[Source], column_axes: int, backward: bool) -> bool:
    """Row offsets are always int64, but indices and column offsets only where they must be."""
    reach = sum(
        (source.axis.size if backward else source.axis.length) * max(source[1:3])
        for source in sources[:column_axes]
    )
    extents = (max(s.axis.size, s.axis.period, s.axis.length, *s[1:3]) for s in sources)
    return max(reach, *extents) >= INT32_LIMIT


def plan_launch(
    sources: Sequence[Source], itemsize: int, aligned: bool, history_length: int, backward: bool
) -> Plan:
    """The launch for a target that is not empty. `sources` come innermost first."""
    sources, run = merge_axes(sources), VECTOR_BYTES // itemsize
    vectors = in_vectors(sources, run, history_length > 0) if aligned else None
    sources, run = (vectors, run) if vectors else (sources, 1)
    sizes = [source.axis.length if backward else source.axis.size for source in sources]
    total = math.prod(sizes)
    if vectors:
        tile, column_axes, fold = tiling.Split(tiling.VECTORS, len(sizes))
    else:
        tile, column_axes, fold = tiling.split(sources, sizes, itemsize, backward)
    if fold:
        _, stride, history_stride, _ = sources[-1]
        sizes[-1:] = fold, ceil_div(sizes[-1], fold)
        sources.append(Source(Axis("constant", sizes[-1]), stride * fold, history_stride * fold))
    rows, columns = math.prod(sizes[column_axes:]), math.prod(sizes[:column_axes])
    long = max(rows, columns) >= INT32_LIMIT or _needs_int64(sources, column_axes, backward)

    grain = tiling.store_grain(rows, columns, itemsize, tile)
    across = divisor(tiling.tiles_in_a_row(columns, grain, tile), long)
    steps = across, grain, tiling.spacing(columns, grain, tile)
    constants = {
        "RULES": tuple(int(source.axis.rule) for source in sources),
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
        constants["BUSY_AXES"] = tiling.busy_axes(sources, tile)
    else:
        constants["JOINED"] = next((i for i, source in enumerate(sources) if source.joined), -1)
    return Plan(
        tiling.programs(rows, columns, grain, tile),
        Walk(rows, columns, total - (rows - 1) * columns, *steps, history_length),
        tuple(_kernel_axis(*axis, long, backward) for axis in zip(sources, sizes, strict=True)),
        constants,
    )
