"""Coordinates that users may edit, joined to native sites that nobody can."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from voxtile.runtime.compiling import untraced
from voxtile.runtime.device import current_stream
from voxtile.sparse.geometry import Geometry, Grid
from voxtile.sparse.rulebook.domain import Domain, Step
from voxtile.sparse.rulebook.sites import OutsideGrid
from voxtile.sparse.rulebook.traced import TracedDomain
from voxtile.sparse.tensor import checked_domain

MARGIN = 1024  # cells beyond the grid within which a site still meets others

# Wrappers such as TRELLIS's make a new sparse tensor around the same indices for every layer.
_BY_INDICES: "WeakValueDictionary[int, Placement]" = WeakValueDictionary()


@dataclass(slots=True)
class Located:
    """The native sites of some coordinates in some grid."""

    coords: Tensor
    grid: Grid
    domain: Domain
    shift: int = 0  # on every axis. Sites outside the grid need a larger one, which starts earlier

    @staticmethod
    def of(indices: Tensor, grid: Grid) -> "Located":
        try:
            domain = checked_domain(indices, grid)
        except OutsideGrid:
            return Located(indices.clone(), grid, _enlarged(indices, grid), MARGIN)
        return Located(domain.sites.coords, grid, domain)

    def reach(self, geometry: Geometry, extra: tuple[int, ...] | None = None) -> Step:
        """To the sites of a convolution or, with its `extra` cells, of a transposed one."""
        if self.shift:
            grid, to_fine = geometry.far_grid(self.grid, extra), extra is not None
            return self.domain.reach(geometry.from_shifted(self.shift, to_fine), grid, to_fine)
        if extra is None:
            return self.domain.coarser(geometry)
        return self.domain.finer(geometry, extra)

    def matches(self, indices: Tensor) -> bool:
        if isinstance(self.domain, TracedDomain):  # `capture` sees to it that every edit counts
            return indices._version == 0
        return indices.device == self.coords.device and torch.equal(indices, self.coords)


def _enlarged(indices: Tensor, grid: Grid) -> Domain:
    """A row beyond the margin, or in no sample, gets a sample of its own."""
    batch_size, *shape = grid
    shape = [size + 2 * MARGIN for size in shape]
    coords = torch.cat([indices[:, :1].long(), indices[:, 1:].long() + MARGIN], dim=1)
    outside = (coords < 0) | (coords >= coords.new_tensor([batch_size, *shape]))
    strays = torch.nonzero(outside.any(1))[:, 0]
    coords[strays] = 0
    coords[strays, 0] = batch_size + torch.arange(len(strays), device=coords.device)
    return checked_domain(coords, (batch_size + len(strays), *shape))


class Placement:
    """Shared by the sparse tensors that have one `indices`, and freed with the last of them.

    Until someone asks for a layer's output indices, they exist only as native sites and need no
    check. From then on each use compares them with those sites, since no version counter sees
    every edit.
    """

    _copied_on: int | None = None  # the handle of the stream that filled `shown`

    def __init__(self, shown: Tensor | None, located: Located | None) -> None:
        self.shown, self.located = shown, located

    @staticmethod
    @untraced
    def of(indices: Tensor) -> "Placement":
        placement = _BY_INDICES.get(id(indices))
        if placement is None:
            placement = _BY_INDICES[id(indices)] = Placement(indices, None)
        return placement

    @staticmethod
    def on(domain: Domain) -> "Placement":
        sites = domain.sites
        return Placement(None, Located(sites.coords, sites.grid, domain))

    @property
    def indices(self) -> Tensor:
        if self.shown is None:
            assert self.located is not None
            self.shown = self.located.coords.clone()
            _BY_INDICES[id(self.shown)] = self
            if self.shown.is_cuda and not is_dynamo_compiling():
                self._copied_on = current_stream(self.shown.get_device())
        elif self._copied_on is not None and self.shown.is_cuda:
            self._await_copy(self.shown)
        return self.shown

    @untraced
    def _await_copy(self, shown: Tensor) -> None:
        """Users who move to another stream cannot know that asking for indices started a copy."""
        if current_stream(shown.get_device()) != self._copied_on:
            if not torch.cuda.is_current_stream_capturing():  # which began by synchronising
                torch.cuda.synchronize(shown.device)
            self._copied_on = None

    def locate(self, grid: Grid) -> Located:
        known, shown = self.located, None if self.shown is None else self.indices
        if known is not None and known.grid == grid and (shown is None or known.matches(shown)):
            return known
        self.located = located = Located.of(self.indices, tuple(map(int, grid)))
        return located
