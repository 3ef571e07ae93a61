"""A rulebook joins a fine and a coarse set of sites, and builds each table when first needed."""

from functools import cached_property

import torch
from torch import Tensor

from voxtile.sparse.geometry import Geometry, linear_keys, tap_rule
from voxtile.sparse.rulebook.sites import Sites, Table

# Rows, the table to read them by, and whether that lists the taps backwards.
Gather = tuple[Tensor, Table, bool]


class Rulebook:
    """Which input row reaches which output row through which tap.

    Taps are numbered with the last axis fastest. Where a site has several rows, tables name the
    lowest. Every tensor that a property returns is a copy.
    """

    is_pointwise = False  # each row meets only itself, as in a plain product

    def __init__(self, geometry: Geometry, fine: Sites, coarse: Sites) -> None:
        self._geometry = geometry
        self._fine = fine
        self._coarse = coarse

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the output grid."""
        return self._coarse.grid[1:]

    @property
    def coords(self) -> Tensor:
        """The output sites: int32 [outputs, 1 + axes]."""
        return self._coarse.coords.clone()

    @property
    def keys(self) -> Tensor:
        """Each output site's index in the flattened [batch_size, *shape] grid: int64 [outputs]."""
        return linear_keys(self._coarse.coords, self._coarse.grid)

    @property
    def input_rows(self) -> Tensor:
        """For each output row and tap, the input row or -1: int32 [outputs, taps]."""
        return self.to_coarse.neighbours.clone(memory_format=torch.contiguous_format)

    @property
    def output_rows(self) -> Tensor:
        """For each input row and tap, the output row or -1: int32 [inputs, taps]."""
        return self.to_fine.neighbours.clone(memory_format=torch.contiguous_format)

    @cached_property
    def to_coarse(self) -> Table:
        return self._fine.table(self._coarse, tap_rule(self._geometry, True))

    @cached_property
    def to_fine(self) -> Table:
        return self._coarse.table(self._fine, tap_rule(self._geometry, False))

    def table(self, to_fine: bool) -> Table:
        return self.to_fine if to_fine else self.to_coarse

    def gather(self, rows: Tensor, to_fine: bool) -> Gather:
        """How to carry `rows` to the other set. The two directions are each other's adjoints."""
        return (self._coarse if to_fine else self._fine).merge(rows), self.table(to_fine), False


class SubmanifoldRulebook(Rulebook):
    """Both sets are the same, and every row is its own centre tap. One table serves both ways."""

    def __init__(self, geometry: Geometry, sites: Sites) -> None:
        super().__init__(geometry, sites, sites)
        self.is_pointwise = geometry.taps == 1

    @property
    def output_rows(self) -> Tensor:
        return self.input_rows.flip(1)

    @cached_property
    def to_coarse(self) -> Table:
        rule = tap_rule(self._geometry, True)
        table = self._fine.table(self._fine, rule, identity_tap=self._geometry.taps // 2)
        table.is_shared, table.symmetric = True, not self._fine.has_duplicates
        return table

    @cached_property
    def _back_with_duplicates(self) -> Table:
        """Reads each site's summed rows off the centre, and after them a row's own value at it."""
        forward = self.to_coarse.neighbours
        centre = self._geometry.taps // 2
        own = forward[:, centre]
        neighbours = torch.where((self._fine.duplicates.owners == own)[:, None], forward, -1)
        neighbours[:, centre] = own + len(own)
        return self.to_coarse.with_neighbours(neighbours)

    def gather(self, rows: Tensor, to_fine: bool) -> Gather:
        if to_fine and self._fine.has_duplicates:
            rows = torch.cat([self._fine.merge(rows), rows])
            return rows, self._back_with_duplicates, True
        return rows, self.to_coarse, to_fine
