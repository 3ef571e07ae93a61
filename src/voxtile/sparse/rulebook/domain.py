"""A set of sites together with the rulebooks found on it, by geometry."""

from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from voxtile.runtime import device
from voxtile.sparse.geometry import MAX_SITES, Geometry, Grid, tap_rule, within_limits
from voxtile.sparse.rulebook.book import Rulebook, SubmanifoldRulebook
from voxtile.sparse.rulebook.portable import SortedSites
from voxtile.sparse.rulebook.sites import Sites, Table

_BY_COORDS: "WeakValueDictionary[int, Domain]" = WeakValueDictionary()


def _sites(coords: Tensor, grid: Grid) -> Sites:
    chip = device.kernel_chip(coords.device)
    if chip is None:
        return SortedSites(coords, grid)
    sites: Sites = device.kernels("sparse.rulebook.on_device").DeviceSites(coords, grid, chip)
    return sites


class Step(NamedTuple):
    """The way from a set of sites to those of an operator's output."""

    book: Rulebook
    domain: "Domain"
    to_fine: bool


class Domain:
    """Shared by all sparse tensors on the same sites, and freed with the last of them.

    Rulebooks refer to sites and never to the domain that holds them, so there is no cycle for the
    garbage collector to find.
    """

    def __init__(self, sites: Sites, coords_dtype: torch.dtype) -> None:
        self.sites = sites
        self.coords_dtype = coords_dtype
        self._submanifold: dict[Geometry, Rulebook] = {}
        self._reached: dict[tuple[Geometry, Grid, bool], Step] = {}
        _BY_COORDS[id(sites.coords)] = self

    @cached_property
    def _given(self) -> "WeakKeyDictionary[Domain, dict[Geometry, Rulebook]]":
        return WeakKeyDictionary()

    @staticmethod
    def checked(coords: Tensor, grid: Grid) -> "Domain":
        """From a user's coordinates, which are copied and inspected."""
        sites = _sites(coords.new_empty(coords.shape, dtype=torch.int32), grid)
        sites.adopt(coords)
        return Domain(sites, coords.dtype)

    @staticmethod
    def trusted(coords: Tensor, grid: Grid, coords_dtype: torch.dtype = torch.int32) -> "Domain":
        """From our own int32 coordinates, which are distinct, grouped by sample and in the grid."""
        return Domain(_sites(coords.contiguous(), grid), coords_dtype)

    @staticmethod
    def owning(coords: Tensor) -> "Domain | None":
        """The domain whose private coordinates these are, as they enter a compiled graph."""
        return _BY_COORDS.get(id(coords))

    def union(self, *others: "Domain") -> "Domain":
        """The sorted sites that any of several sets on one grid holds."""
        domains = self, *others
        grid, rows = self.sites.grid, sum(each.sites.rows for each in domains)
        if rows > MAX_SITES:
            raise ValueError(f"the tensors have {rows} rows in all, and the limit is 2**29")
        joined = _sites(torch.cat([each.sites.coords for each in domains]), grid)
        same_site = tap_rule(Geometry.centred(len(grid) - 1, 1, 1), False)
        return Domain(joined.reach(same_site, grid), self.coords_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain.checked, (self.sites.coords.to(self.coords_dtype), self.sites.grid)

    def picked(self, rows: Tensor) -> "Domain":
        """The sites of some rows, which come in ascending order."""
        sites = _sites(self.sites.coords.index_select(0, rows), self.sites.grid)
        sites.has_duplicates, sites.is_grouped = self.sites.has_duplicates, self.sites.is_grouped
        return Domain(sites, self.coords_dtype)

    def around(self, coords: Tensor, geometry: Geometry) -> Table:
        """The rows in the windows at int32 `coords`, which may repeat and lie outside the grid."""
        return self.sites.table(_sites(coords, self.sites.grid), tap_rule(geometry, True))

    def submanifold(self, geometry: Geometry) -> "Step":
        book = self._submanifold.get(geometry)
        if book is None:
            book = self._submanifold[geometry] = SubmanifoldRulebook(geometry, self.sites)
        return Step(book, self, False)

    def coarser(self, geometry: Geometry) -> "Step":
        """To the sites that a convolution reaches from these."""
        return self.reach(geometry, geometry.far_grid(self.sites.grid), to_fine=False)

    def finer(self, geometry: Geometry, extra: tuple[int, ...]) -> "Step":
        """To the sites that a transposed convolution reaches from these."""
        return self.reach(geometry, geometry.far_grid(self.sites.grid, extra), to_fine=True)

    def is_coarser(self, fine: "Domain", geometry: Geometry) -> bool:
        """Whether a convolution of `fine` gives this grid."""
        return geometry.far_grid(fine.sites.grid) == self.sites.grid

    def reach(self, geometry: Geometry, grid: Grid, to_fine: bool) -> "Step":
        """To the sites of `grid` that these reach."""
        key = geometry, grid, to_fine
        step = self._reached.get(key)
        if step is None:
            far = self.sites.reach(tap_rule(geometry, to_fine), within_limits(grid))
            fine, coarse = (far, self.sites) if to_fine else (self.sites, far)
            made = Step(Rulebook(geometry, fine, coarse), Domain(far, self.coords_dtype), to_fine)
            step = self._reached.setdefault(key, made)
        return step

    def onto(self, far: "Domain", geometry: Geometry, to_fine: bool) -> "Step":
        """To given sites."""
        known = self._reached.get((geometry, far.sites.grid, to_fine))
        if known is not None and known.domain is far:
            return known
        known = far._reached.get((geometry, self.sites.grid, not to_fine))
        if known is not None and known.domain is self:
            return Step(known.book, far, to_fine)
        fine, coarse = (far, self) if to_fine else (self, far)
        books = fine._given.setdefault(coarse, {})
        if geometry not in books:
            books[geometry] = Rulebook(geometry, fine.sites, coarse.sites)
        return Step(books[geometry], far, to_fine)
