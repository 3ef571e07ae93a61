"""A neighbour table repacked as tiles of rows, for the gather kernel."""

from functools import cache, cached_property
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import ceil_div, power_of_two
from voxtile.runtime.launch import Kernel, Variant
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.pairs import Pairs, pair_lists
from voxtile.sparse.rulebook.row_order import sort_rows
from voxtile.sparse.rulebook.sites import Table

TILE_ROWS = 128  # within 15% of the best for every width, so a table is packed only once
MOST_TAP_LANES = 32
RANKED_TILES = 8  # for each program
RANK_WINDOW = 1024  # tiles are ranked only against those near them, which keeps the work linear

_SORTED: set[torch.device] = set()


class Tiles(NamedTuple):
    schedule: Tensor  # [tiles, 2]: a tile and its number of live taps, in starting order
    taps: Tensor  # [tiles, taps]: the live taps, packed to the front
    sources: Tensor  # [tiles, taps, rows]: the source row or -1, for each live tap
    targets: Tensor  # [tiles, rows]: the target row or -1


@Kernel
def pack_tiles(
    neighbours: tl.tensor,
    order: tl.tensor,
    ordered: tl.int32,
    row_count: tl.tensor,
    schedule: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    tile_targets: tl.tensor,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    TAP_LANES: tl.constexpr,
) -> None:
    """Tiles are scheduled as they come. So are the rows, after the first `ordered`."""
    tile = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, ROWS)
    place = tile * ROWS + lane
    row = tl.where(place < ordered, tl.load(order + place, place < ordered), place)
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
    tl.store(schedule + 2 * tile, tile)
    tl.store(schedule + 2 * tile + 1, length)


@Kernel
def rank_tiles(
    unranked: tl.tensor,
    tiles: tl.int32,
    schedule: tl.tensor,
    TILES: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)
    start = tl.program_id(0) * TILES // WINDOW * WINDOW
    rival = start + tl.arange(0, WINDOW)
    length = tl.load(unranked + 2 * tile + 1, tile < tiles, other=-1)
    urgency = length * WINDOW - tile
    rival_urgency = tl.load(unranked + 2 * rival + 1, rival < tiles, other=-1) * WINDOW - rival
    place = start + tl.sum((rival_urgency[None, :] > urgency[:, None]).to(tl.int32), 1)
    tl.store(schedule + 2 * place, tile, tile < tiles)
    tl.store(schedule + 2 * place + 1, length, tile < tiles)


_RANK = rank_tiles.bind(TILES=RANKED_TILES, WINDOW=RANK_WINDOW)


@cache
def _packing(taps: int) -> Variant:
    lanes = min(power_of_two(taps), MOST_TAP_LANES)
    return pack_tiles.bind(TAPS=taps, ROWS=TILE_ROWS, TAP_LANES=lanes)


class TiledTable(Table):
    """A table that kernels built.

    `masks` is int32 [words, capacity]: bit t % 32 of word t // 32 tells whether a row has a source
    at tap t. The first element of `row_count` is the number of rows in use.
    """

    is_fixed = False  # in a captured graph, whose kernels may depend on the capacity
    has_idle_taps = False  # adjacent rows leave most taps empty, and the same ones

    def __init__(
        self,
        neighbours: Tensor,
        identity_tap: int | None,
        masks: Tensor,
        geometry: Geometry,
        row_count: Tensor,
        chip: Chip,
    ) -> None:
        super().__init__(neighbours, identity_tap)
        self.chip: Chip = chip
        self.capacity, self.taps = neighbours.shape
        self.masks = masks
        self._geometry = geometry
        self.row_count = row_count

    def with_neighbours(self, neighbours: Tensor) -> "TiledTable":
        twin = TiledTable(neighbours, None, self.masks, self._geometry, self.row_count, self.chip)
        twin.is_shared, twin._order = self.is_shared, self._order
        return twin

    @cached_property
    def _order(self) -> Tensor | None:
        return sort_rows(self.masks, self._geometry) if self.taps > 1 else None

    @cached_property
    def plain_tiles(self) -> Tiles:
        """With the rows as they come, which saves a sort and leaves the tiles less full."""
        if self.masks.device not in _SORTED:
            _ = self.tiles  # compiles the sort now, and not when a larger input comes
        return self._pack(None)

    @cached_property
    def tiles(self) -> Tiles:
        if self.taps > 1 and self.capacity:
            _SORTED.add(self.masks.device)
        tiles = self._pack(self._order)
        count, schedule = tiles.schedule.shape[0], torch.empty_like(tiles.schedule)
        _RANK.launch(ceil_div(count, RANKED_TILES), (tiles.schedule, count, schedule))
        return Tiles(schedule, *tiles[1:])

    def _pack(self, order: Tensor | None) -> Tiles:
        count, taps, new = ceil_div(self.capacity, TILE_ROWS), self.taps, self.neighbours.new_empty
        tiles = Tiles(
            new(count, 2), new(count, taps), new(count, taps, TILE_ROWS), new(count, TILE_ROWS)
        )
        # Any int32 pointer stands in for a missing order, so that both cases share one binary.
        ordering = (self.masks, 0) if order is None else (order, self.capacity)
        _packing(taps).launch(count, (self.neighbours, *ordering, self.row_count, *tiles))
        return tiles

    @cached_property
    def pairs(self) -> Pairs:
        return pair_lists(self.neighbours, self.masks, self.symmetric)
