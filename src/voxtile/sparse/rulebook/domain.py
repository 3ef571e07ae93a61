"""A set of sites together with the rulebooks found on it, by geometry."""

from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from voxtile.runtime import device
from voxtile.runtime.cpu import suits_cpu_kernels
from voxtile.sparse.geometry import MAX_SITES, Geometry, Grid, tap_rule, within_limits
from voxtile.sparse.rulebook.book import Rulebook, SubmanifoldRulebook
from voxtile.sparse.rulebook.portable import SortedSites
from voxtile.sparse.rulebook.sites import Sites, Table

_BY_COORDS: "WeakValueDictionary[int, Domain]" = WeakValueDictionary()


def _sites(coords: Tensor, grid: Grid) -> Sites:
    chip = device.kernel_chip(coords.device)
    sites: Sites
    if chip is not None:
        sites = device.kernels("sparse.rulebook.on_device").DeviceSites(coords, grid, chip)
    elif suits_cpu_kernels(coords):
        sites = device.kernels("sparse.rulebook.cpu_sites").HashedSites(coords, grid)
    else:
        sites = SortedSites(coords, grid)
    return sites


def _sites_among(sites: Sites, coords: Tensor) -> Sites:
    """Some or all of the rows of `sites`, in their order."""
    some = _sites(coords, sites.grid)
    some.has_duplicates, some.is_grouped = sites.has_duplicates, sites.is_grouped
    return some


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
        self._gpu = sites.coords.get_device() if sites.coords.is_cuda else -1
        self._by_stream = {device.current_stream(self._gpu): sites}
        self._submanifold: dict[tuple[Sites, Geometry], Rulebook] = {}
        self._reached: dict[tuple[Sites, Geometry, Grid, bool], Step] = {}
        _BY_COORDS[id(sites.coords)] = self

    @cached_property
    def _given(self) -> "WeakKeyDictionary[Domain, dict[tuple[Sites, Geometry], Rulebook]]":
        return WeakKeyDictionary()

    def on_stream(self) -> Sites:
        """The sites to work with. Each stream has its own lookups and rulebooks.

        They are built on demand, so a user could neither wait for them nor keep them alive.
        """
        stream = device.current_stream(self._gpu)
        return self._by_stream.get(stream) or self._for_another(stream)

    def _for_another(self, stream: int) -> Sites:
        sites = self.sites
        if sites.orders_streams:
            return sites
        if sites.coords.is_cuda:
            if torch.cuda.is_current_stream_capturing():  # a graph must use those of its warm-up
                return [*self._by_stream.values()][-1]
            sites.coords.record_stream(torch.cuda.current_stream(sites.device))
        return self._by_stream.setdefault(stream, _sites_among(sites, sites.coords))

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
        joined = self.on_stream()
        if others:
            joined = _sites(torch.cat([each.on_stream().coords for each in domains]), grid)
        same_site = tap_rule(Geometry.centred(len(grid) - 1, 1, 1), False)
        return Domain(joined.reach(same_site, grid), self.coords_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain.checked, (self.sites.coords.to(self.coords_dtype), self.sites.grid)

    def picked(self, rows: Tensor) -> "Domain":
        """The sites of some rows, which come in ascending order."""
        sites = self.on_stream()
        return Domain(_sites_among(sites, sites.coords.index_select(0, rows)), self.coords_dtype)

    def around(self, coords: Tensor, geometry: Geometry) -> Table:
        """The rows in the windows at int32 `coords`, which may repeat and lie outside the grid."""
        corners = _sites(coords, self.sites.grid)
        corners.has_duplicates = True  # so nothing is looked up among them
        return self.on_stream().table(corners, tap_rule(geometry, True))

    def submanifold(self, geometry: Geometry) -> "Step":
        key = sites, _ = self.on_stream(), geometry
        book = self._submanifold.get(key)
        if book is None:
            book = self._submanifold[key] = SubmanifoldRulebook(geometry, sites)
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
        near = self.on_stream()
        key = near, geometry, grid, to_fine
        step = self._reached.get(key)
        if step is None:
            far = near.reach(tap_rule(geometry, to_fine), within_limits(grid))
            fine, coarse = (far, near) if to_fine else (near, far)
            made = Step(Rulebook(geometry, fine, coarse), Domain(far, self.coords_dtype), to_fine)
            step = self._reached.setdefault(key, made)
        return step

    def onto(self, far: "Domain", geometry: Geometry, to_fine: bool) -> "Step":
        """To given sites."""
        start, end = self.on_stream(), far.on_stream()
        known = self._reached.get((start, geometry, end.grid, to_fine))
        if known is not None and known.domain is far:
            return known
        known = far._reached.get((end, geometry, start.grid, not to_fine))
        if known is not None and known.domain is self:
            return Step(known.book, far, to_fine)
        fine, coarse = (far, self) if to_fine else (self, far)
        books, key = fine._given.setdefault(coarse, {}), (fine.on_stream(), geometry)
        if key not in books:
            books[key] = Rulebook(geometry, fine.on_stream(), coarse.on_stream())
        return Step(books[key], far, to_fine)
