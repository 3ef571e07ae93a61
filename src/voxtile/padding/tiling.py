"""Which tile suits a target, and how it is laid over it.

The outer axes number the target's rows, and the inner axes its columns. A thread holds the same
few columns of several rows, so it works out each column's source once for all of them.
"""

import math
from typing import NamedTuple

from voxtile.padding.merging import Source
from voxtile.runtime.indexing import ceil_div


class Config(NamedTuple):
    rows: int
    columns: int
    store: int  # columns that a thread stores at once
    own: int  # adjacent columns that a thread loads, or 0 if adjacent threads load adjacent rows
    warps: int
    # Left to itself, ptxas saves registers by waiting for each load before it starts the next.
    registers: int = 128


# All but MANY_LOOPS were picked from sweeps on an H100, over shapes in benchmarks/pad_cases.py.
VECTORS = Config(1, 128, 1, 1, 2)
SMALL = Config(1, 512, 4, 4, 4)
ONE_ROW = Config(1, 1024, 4, 4, 2)
MANY_LOOPS = Config(1, 256, 4, 4, 1)
TRANSPOSED = Config(64, 64, 1, 0, 4)
FORWARD_ROWS = Config(4, 512, 8, 8, 2, 255)
BACKWARD_ROWS = Config(8, 128, 4, 4, 1)

SECTOR_BYTES = 32
LEAST_ELEMENTS_FOR_ROWS = 2**20  # smaller targets need all the programs they can get
LEAST_ELEMENTS_TO_TRANSPOSE = 2**17
LEAST_TILES_IN_A_ROW = 16
MOST_LOOPS = 5  # with more, the state of several rows no longer fits in registers


class Split(NamedTuple):
    tile: Config
    column_axes: int
    fold: int = 0  # if not 0, this much of the outermost axis goes into each row


def spacing(columns: int, grain: int, tile: Config) -> int:
    return grain // math.gcd(columns, grain) if tile.rows > 1 else 1


def tiles_in_a_row(columns: int, grain: int, tile: Config) -> int:
    return ceil_div(columns + grain - math.gcd(columns, grain), tile.columns)


def programs(rows: int, columns: int, grain: int, tile: Config) -> int:
    apart = spacing(columns, grain, tile)
    return ceil_div(rows, tile.rows * apart) * apart * tiles_in_a_row(columns, grain, tile)


def usage(rows: int, columns: int, grain: int, tile: Config) -> float:
    """The share of the tiles' elements that lie in the target."""
    return rows * columns / (programs(rows, columns, grain, tile) * tile.rows * tile.columns)


def _fewest_axes(sizes: list[int], columns: int) -> int:
    """How many inner axes make a row of at least this many columns, or all of them."""
    return next((n for n in range(1, len(sizes)) if math.prod(sizes[:n]) >= columns), len(sizes))


def split(sources: list[Source], sizes: list[int], itemsize: int, backward: bool) -> Split:
    """The tile for elements that are loaded one by one, and which axes number its columns."""
    total = math.prod(sizes)
    if sources[0].stride * itemsize >= SECTOR_BYTES and total >= LEAST_ELEMENTS_TO_TRANSPOSE:
        for count, source in enumerate(sources):
            if source.stride == 1 and min(sizes[count], math.prod(sizes[:count])) >= 16:
                return Split(TRANSPOSED, count)
    if total < LEAST_ELEMENTS_FOR_ROWS:
        return Split(SMALL, len(sizes))

    if backward and sum(source.axis.repeats for source in sources) > MOST_LOOPS:
        return Split(MANY_LOOPS, _fewest_axes(sizes, 4 * MANY_LOOPS.columns))

    tile = BACKWARD_ROWS if backward else FORWARD_ROWS
    inner = math.prod(sizes[:-1])
    if inner < LEAST_TILES_IN_A_ROW * tile.columns and len(sizes) > 1:
        folds = ceil_div(LEAST_TILES_IN_A_ROW * tile.columns, inner * SECTOR_BYTES)
        return Split(tile, len(sizes), folds * SECTOR_BYTES)

    # Tiles of one row work out every axis of a row for each element, so they suit few axes.
    few = _fewest_axes(sizes, LEAST_TILES_IN_A_ROW * ONE_ROW.columns)
    best, least_worth = Split(ONE_ROW, few), (0.8 if backward else 1.5) / few
    for count in range(len(sizes) - 1, 0, -1):
        columns = math.prod(sizes[:count])
        worth = usage(math.prod(sizes[count:]), columns, tile.store, tile)
        if backward and not sources[count].axis.is_plain:  # a border row holds up its whole tile
            size, span = sizes[count], tile.rows * spacing(columns, tile.store, tile)
            worth *= (size + 2) / (size + min(size, span))
        if worth > least_worth:
            best, least_worth = Split(tile, count), worth + 0.1  # each choice is one more compile
    return best


def busy_axes(sources: list[Source], tile: Config) -> int:
    """How many inner axes to treat as if every tile met their borders."""
    if tile == ONE_ROW and sources[0].axis.length >= LEAST_TILES_IN_A_ROW * tile.columns:
        return 0
    if tile != BACKWARD_ROWS:
        return len(sources)
    looping = (n for n, source in enumerate(sources, 1) if source.axis.repeats)
    return next(looping, 0)


def store_grain(rows: int, columns: int, itemsize: int, tile: Config) -> int:
    """The alignment of a tile in its row. Whole sectors gain 3%, if the rows can be grouped so."""
    grain = max(SECTOR_BYTES // itemsize, tile.store) if rows > 1 and tile.own else tile.store
    while grain > tile.store and usage(rows, columns, grain, tile) < 0.9:
        grain //= 2
    return grain
