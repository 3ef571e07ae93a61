"""A set of sites together with the rulebooks found on it, by geometry."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from voxtile.runtime import device
from voxtile.sparse.geometry import Geometry, Grid, checked_grid, tap_rule
from voxtile.sparse.rulebook.book import Rulebook, SubmanifoldRulebook
from voxtile.sparse.rulebook.portable import SortedSites
from voxtile.sparse.rulebook.sites import Sites


def _sites(coords: Tensor, grid: Grid) -> Sites:
    chip = device.kernel_chip(coords.device)
    if chip is None:
        return SortedSites(coords, grid)
    from voxtile.sparse.rulebook.hashed import HashedSites  # imports Triton

    return HashedSites(coords, grid, chip)


class Domain:
    """Shared by all sparse tensors on the same sites, and freed with the last of them.

    Rulebooks refer to sites and never to the domain that holds them, so there is no cycle for the
    garbage collector to find.
    """

    def __init__(self, sites: Sites, coords_dtype: torch.dtype) -> None:
        self.sites = sites
        self.coords_dtype = coords_dtype
        self._submanifold: dict[Geometry, Rulebook] = {}
        self._reached: dict[tuple[Geometry, Grid, bool], tuple[Rulebook, Domain]] = {}
        self._given: WeakKeyDictionary[Domain, dict[Geometry, Rulebook]] = WeakKeyDictionary()

    @staticmethod
    def checked(coords: Tensor, grid: Grid) -> "Domain":
        """From a user's coordinates, which are copied and inspected."""
        sites = _sites(coords.new_empty(coords.shape, dtype=torch.int32), grid)
        sites.adopt(coords)
        return Domain(sites, coords.dtype)

    @staticmethod
    def trusted(coords: Tensor, grid: Grid) -> "Domain":
        """From our own int32 coordinates, which are distinct and inside the grid."""
        return Domain(_sites(coords.contiguous(), grid), torch.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Domain.checked, (self.sites.coords.to(self.coords_dtype), self.sites.grid)

    def submanifold(self, geometry: Geometry) -> Rulebook:
        if geometry not in self._submanifold:
            self._submanifold[geometry] = SubmanifoldRulebook(geometry, self.sites, self.sites)
        return self._submanifold[geometry]

    def coarser(self, geometry: Geometry) -> tuple[Rulebook, "Domain"]:
        """The sites that a convolution reaches from these."""
        return self._reach(geometry, geometry.coarse_shape(self.sites.grid[1:]), to_fine=False)

    def finer(self, geometry: Geometry, extra: tuple[int, ...]) -> tuple[Rulebook, "Domain"]:
        """The sites that a transposed convolution reaches from these."""
        return self._reach(geometry, geometry.fine_shape(self.sites.grid[1:], extra), to_fine=True)

    def _reach(
        self, geometry: Geometry, shape: tuple[int, ...], to_fine: bool
    ) -> tuple[Rulebook, "Domain"]:
        key = geometry, shape, to_fine
        if key not in self._reached:
            grid = checked_grid(self.sites.grid[0], shape)
            far = self.sites.reach(tap_rule(geometry, to_fine=to_fine), grid)
            fine, coarse = (far, self.sites) if to_fine else (self.sites, far)
            made = Rulebook(geometry, fine, coarse), Domain(far, self.coords_dtype)
            self._reached.setdefault(key, made)
        return self._reached[key]

    def joining(self, coarse: "Domain", geometry: Geometry) -> Rulebook:
        """The rulebook between these sites and given coarse ones."""
        known = self._reached.get((geometry, coarse.sites.grid[1:], False))
        if known is not None and known[1] is coarse:
            return known[0]
        books = self._given.setdefault(coarse, {})
        return books.setdefault(geometry, Rulebook(geometry, self.sites, coarse.sites))
