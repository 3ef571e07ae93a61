"""What a layer leaves under its `indice_key`. Rulebooks need no keys: only inverse layers do."""

from dataclasses import dataclass

from torch import Tensor

from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.domain import Domain, Step
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.pytorch.placement import Located, Placement


@dataclass(slots=True, eq=False)
class IndiceData:
    source: Placement
    target: Placement
    near: Located  # the input's sites and the output's, as they were when the layer ran
    far: Domain
    geometry: Geometry
    to_fine: bool
    algo: ConvAlgo

    def step_back(self) -> Step:
        geometry = self.geometry
        if self.near.shift:
            geometry = geometry.from_shifted(self.near.shift, self.to_fine)
        return self.far.onto(self.near.domain, geometry, not self.to_fine)

    @property
    def is_subm(self) -> bool:
        return self.far is self.near.domain

    @property
    def indices(self) -> Tensor:
        return self.source.indices

    @property
    def out_indices(self) -> Tensor:
        return self.target.indices

    @property
    def spatial_shape(self) -> list[int]:
        return [*self.near.grid[1:]]

    @property
    def out_spatial_shape(self) -> list[int]:
        return self.spatial_shape if self.is_subm else [*self.far.sites.grid[1:]]

    @property
    def ksize(self) -> list[int]:
        return [*self.geometry.kernel]

    @property
    def stride(self) -> list[int]:
        return [*self.geometry.stride]

    @property
    def padding(self) -> list[int]:
        return [*self.geometry.padding]

    @property
    def dilation(self) -> list[int]:
        return [*self.geometry.dilation]
