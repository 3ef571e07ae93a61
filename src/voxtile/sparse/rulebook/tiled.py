"""A neighbour table repacked for the kernels: as tiles of rows, and as pair lists for each tap."""

from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.launch import Kernel, ceil_div, power_of_two
from voxtile.sparse.rulebook.row_order import sort_rows
from voxtile.sparse.rulebook.sites import Table

MOST_TAP_LANES = 32
RANKED_TILES = 8  # for each program
RANK_WINDOW = 1024  # tiles are ranked only against those near them, which keeps the work linear
PAIR_ROWS = 64
MOST_SPANS = 512  # every span sums the counts of all the spans before it


class Tiles(NamedTuple):
    schedule: Tensor  # [tiles, 2]: a tile and its number of live taps, longest first
    taps: Tensor  # [tiles, taps]: the live taps, packed to the front
    sources: Tensor  # [tiles, taps, rows]: the source row or -1, for each live tap
    targets: Tensor  # [tiles, rows]: the target row or -1


class Pairs(NamedTuple):
    sources: Tensor  # [taps, capacity], packed to the front
    targets: Tensor  # [taps, capacity], ascending
    counts: Tensor  # [taps]


@Kernel
def pack_tiles(
    neighbours: tl.tensor,
    order: tl.tensor,
    capacity: tl.int32,
    row_count: tl.tensor,
    lengths: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    tile_targets: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, ROWS)
    place = tile * ROWS + lane
    row = place if order is None else tl.load(order + place, place < capacity, other=capacity)
    used = row < tl.load(row_count)
    tl.store(tile_targets + place, tl.where(used, row, -1).to(tl.int32))
    length = 0
    for first in range(0, TAPS, TAP_LANES):
        tap = first + tl.arange(0, TAP_LANES)
        mask = used[None, :] & (tap < TAPS)[:, None]
        source = tl.load(neighbours + row[None, :] * TAPS + tap[:, None], mask, other=-1)
        live = tl.max(source, 1) >= 0
        slot = tile * TAPS + length + tl.cumsum(live.to(tl.int32), 0) - 1
        tl.store(tile_taps + slot, tap, live)
        tl.store(tile_sources + slot[:, None] * ROWS + lane[None, :], source, live[:, None])
        length += tl.sum(live.to(tl.int32))
    tl.store(lengths + tile, length)


@Kernel
def rank_tiles(
    lengths: tl.tensor,
    tiles: tl.int32,
    schedule: tl.tensor,
    TILES: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
    start = tl.program_id(0) * TILES // WINDOW * WINDOW
    rival = start + tl.arange(0, WINDOW)
    length = tl.load(lengths + tile, tile < tiles, other=-1)
    urgency = length * WINDOW - tile
    rival_urgency = tl.load(lengths + rival, rival < tiles, other=-1) * WINDOW - rival
    place = start + tl.sum((rival_urgency[None, :] > urgency[:, None]).to(tl.int32), 1)
    tl.store(schedule + 2 * place, tile, tile < tiles)
    tl.store(schedule + 2 * place + 1, length, tile < tiles)


@triton.jit
def _span_and_taps(TAPS: tl.constexpr, TAP_LANES: tl.constexpr) -> tl.tensor:
    blocks: tl.constexpr = (TAPS + TAP_LANES - 1) // TAP_LANES
    program = tl.program_id(0)
    return program // blocks, program % blocks * TAP_LANES + tl.arange(0, TAP_LANES)


@triton.jit
def _by_tap(
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    tap: tl.tensor,
    TAPS: tl.constexpr,
    FILL: tl.constexpr,
) -> tl.tensor:
    """A block of a [rows, TAPS] matrix, transposed."""
    mask = (row < rows)[None, :] & (tap < TAPS)[:, None]
    return tl.load(matrix + row.to(tl.int64)[None, :] * TAPS + tap[:, None], mask, other=FILL)


@Kernel
def count_pairs(
    neighbours: tl.tensor,
    capacity: tl.int32,
    span_rows: tl.int32,
    span_counts: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    span, tap = _span_and_taps(TAPS, TAP_LANES)
    count = tl.zeros((TAP_LANES, ROWS), tl.int32)
    for first in range(0, span_rows, ROWS):
        row = span * span_rows + first + tl.arange(0, ROWS)
        count += (_by_tap(neighbours, row, capacity, tap, TAPS, -1) >= 0).to(tl.int32)
    tl.store(span_counts + span * TAPS + tap, tl.sum(count, 1), tap < TAPS)


@Kernel
def list_pairs(
    neighbours: tl.tensor,
    capacity: tl.int32,
    span_rows: tl.int32,
    span_counts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    span, tap = _span_and_taps(TAPS, TAP_LANES)
    earlier = tl.zeros((TAP_LANES, 2 * ROWS), tl.int32)
    for first in range(0, span, 2 * ROWS):
        earlier += _by_tap(span_counts, first + tl.arange(0, 2 * ROWS), span, tap, TAPS, 0)
    count = tl.sum(earlier, 1)
    for first in range(0, span_rows, ROWS):
        row = span * span_rows + first + tl.arange(0, ROWS)
        source = _by_tap(neighbours, row, capacity, tap, TAPS, -1)
        paired = (source >= 0).to(tl.int32)
        place = (tap.to(tl.int64) * capacity + count)[:, None] + tl.cumsum(paired, 1) - 1
        tl.store(sources + place, source, source >= 0)
        tl.store(targets + place, tl.broadcast_to(row[None, :], source.shape), source >= 0)
        count += tl.sum(paired, 1)
    tl.store(counts + tap, count, (tap < TAPS) & ((span + 1) * span_rows >= capacity))


class TiledTable(Table):
    """A table that kernels built. The first element of `row_count` is the number of rows in use."""

    def __init__(
        self,
        neighbours: Tensor,
        identity_tap: int | None,
        order_keys: Tensor,
        row_count: Tensor,
        chip: Chip,
    ) -> None:
        super().__init__(neighbours, identity_tap)
        self.chip: Chip = chip
        self.capacity, self.taps = neighbours.shape
        self._order_keys = order_keys
        self._row_count = row_count
        self._tap_lanes = min(power_of_two(self.taps), MOST_TAP_LANES)
        self._tiles: dict[int, Tiles] = {}

    def with_neighbours(self, neighbours: Tensor) -> "TiledTable":
        return TiledTable(neighbours, None, self._order_keys, self._row_count, self.chip)

    @cached_property
    def _order(self) -> Tensor | None:
        return sort_rows(self._order_keys) if self.taps > 1 else None

    def tiles(self, rows: int) -> Tiles:
        if rows not in self._tiles:
            self._tiles[rows] = self._pack(rows)
        return self._tiles[rows]

    def _pack(self, rows: int) -> Tiles:
        count, new = ceil_div(self.capacity, rows), self.neighbours.new_empty
        lengths = new(count)
        tiles = Tiles(
            new(count, 2), new(count, self.taps), new(count, self.taps, rows), new(count, rows)
        )
        pack_tiles(
            count,
            *(self.neighbours, self._order, self.capacity, self._row_count),
            *(lengths, tiles.taps, tiles.sources, tiles.targets),
            TAPS=self.taps,
            ROWS=rows,
            TAP_LANES=self._tap_lanes,
        )
        programs = ceil_div(count, RANKED_TILES)
        rank_tiles(programs, lengths, count, tiles.schedule, TILES=RANKED_TILES, WINDOW=RANK_WINDOW)
        return tiles

    @cached_property
    def pairs(self) -> Pairs:
        capacity, taps, new = self.capacity, self.taps, self.neighbours.new_empty
        span_rows = max(ceil_div(capacity, MOST_SPANS * PAIR_ROWS), 1) * PAIR_ROWS
        spans = max(ceil_div(capacity, span_rows), 1)
        programs = spans * ceil_div(taps, self._tap_lanes)
        spanned = self.neighbours, capacity, span_rows, new(spans, taps)
        constants = {"TAPS": taps, "ROWS": PAIR_ROWS, "TAP_LANES": self._tap_lanes}
        pairs = Pairs(new(taps, capacity), new(taps, capacity), new(taps))
        count_pairs(programs, *spanned, **constants)
        list_pairs(programs, *spanned, *pairs, **constants)
        return pairs
