"""A recording as a graph over buffers of a fixed capacity."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_unflatten

from voxtile.capturing import cuda, interfaces
from voxtile.capturing.bounded import BoundedSites, Room
from voxtile.capturing.interfaces import Sparse
from voxtile.capturing.recording import Output, Recording
from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import round_up
from voxtile.sparse.geometry import MAX_CELLS, MAX_SITES, Grid
from voxtile.sparse.rulebook import header
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.rulebook.tiled import TILE_ROWS

# Unused rows cost a convolution next to nothing, but other operators run over all of them.
ROW_HEADROOM, REACHED_HEADROOM, CELL_HEADROOM = 1.25, 1.2, 2


def rooms_for(recording: Recording, capacity: int, earlier: Sequence[Room]) -> list[Room]:
    """For inputs of `capacity` rows. Reached levels get more, as scans thin out differently."""
    growth = capacity / max(recording.levels[0].rows, 1)
    rooms: list[Room] = []
    for level, grid in zip(recording.levels, recording.grids(recording.grid), strict=True):
        rows = math.ceil(level.rows * growth * REACHED_HEADROOM) if rooms else capacity
        rows = min(round_up(max(rows, 1), TILE_ROWS), MAX_SITES)
        rooms.append(Room(rows, min(CELL_HEADROOM * math.prod(grid), MAX_CELLS)))
    if len(earlier) != len(rooms):
        return rooms
    return [Room(*map(max, new, old)) for new, old in zip(rooms, earlier, strict=True)]


class Overflow(Exception):
    """The graph cannot serve this scan, and another could."""


class Irregular(Exception):
    """No graph serves this scan."""


class Program:
    def __init__(self, recording: Recording, rooms: list[Room], x: Sparse, chip: Chip) -> None:
        self.recording, self.rooms = recording, rooms
        rows, like = rooms[0].rows, x.features
        coords, _, self._coords_dtype = interfaces.contents(x)
        self._features = like.new_zeros(rows, like.shape[1])
        self._coords = coords.new_zeros(rows, len(recording.grid))
        self._headers = coords.new_empty(len(rooms), header.FIELDS, dtype=torch.int64)
        self._describe(0, recording.grids(recording.grid))
        self._graph = cuda.Graph(lambda: self._run(chip), like.device)

    def _describe(self, rows: int, grids: list[Grid]) -> None:
        fields = [header.fields_of(0 if level else rows, grid) for level, grid in enumerate(grids)]
        self._headers.copy_(torch.from_numpy(np.array(fields)), non_blocking=True)

    def _run(self, chip: Chip) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and each level's coordinates."""
        recording, pending = self.recording, list(zip(self._headers, self.rooms, strict=True))
        sites = BoundedSites.given(self._coords, recording.grid, chip, pending)
        domains = [Domain(sites, self._coords_dtype)]
        # Each is joined by the first table that needs it, and all at the end.
        everything = cuda.Branch(sites.branch)
        with everything.working(joins=False):
            for _, _, parent, geometry, extra in recording.levels[1:]:
                assert geometry is not None
                near = domains[parent]
                step = near.coarser(geometry) if extra is None else near.finer(geometry, extra)
                domains.append(step.domain)
        outputs = recording.play(self._features, domains)
        everything.join()
        return outputs, [domain.sites.coords for domain in domains]

    def __call__(self, x: Sparse, is_current: Callable[[], bool]) -> Any:
        """`is_current` tells whether the model is as it was, and runs while the GPU does."""
        (coords, grid, _), recording = interfaces.contents(x), self.recording
        rows, grids = coords.shape[0], recording.grids(grid)
        if rows == 0 or rows != x.features.shape[0] or coords.device != self._coords.device:
            raise Irregular
        if (
            rows > self.rooms[0].rows
            or any(grid[axis] != recording.grid[axis] for axis in recording.pinned)
            or any(
                math.prod(g) > room.cells for g, room in zip(grids[1:], self.rooms[1:], strict=True)
            )
        ):
            raise Overflow
        with self._graph.borrowed():
            self._features[:rows] = x.features
            self._coords[:rows] = coords
            self._describe(rows, grids)
            self._graph.replay()
            is_stale = not is_current()
            headers = self._headers.tolist()
            given = headers[0]
            if given[header.DUPLICATES.value] or given[header.FIRST_OUTSIDE.value] < rows:
                raise Irregular
            if is_stale or any(each[header.GRID.value] != grid[0] for each in headers):
                raise Overflow
            counts = [each[header.COUNT.value] for each in headers]
            if 0 in counts:
                raise Irregular
            return self._results(x, counts, grids)

    def _results(self, x: Sparse, counts: list[int], grids: list[Grid]) -> Any:
        """Copies, which the next call leaves alone."""
        outputs, all_coords = self._graph.result
        tensors, domains, leaves = iter(outputs), {}, []
        for leaf in self.recording.leaves:
            if isinstance(leaf, Output):
                level, kind = leaf.value.level, leaf.kind
                leaf = (next(tensors) if level is None else next(tensors)[: counts[level]]).clone()
                if level is not None and not issubclass(kind, Tensor):
                    if level == 0:
                        leaf = interfaces.with_features(x, kind, leaf)
                    else:
                        if level not in domains:
                            coords = all_coords[level][: counts[level]].clone()
                            domains[level] = Domain.trusted(
                                coords, grids[level], self._coords_dtype
                            )
                        leaf = interfaces.on(kind, domains[level], leaf)
            leaves.append(leaf)
        return tree_unflatten(leaves, self.recording.structure)
