"""What a layer leaves under its `indice_key`. Rulebooks need no keys: only inverse layers do."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.domain import Domain
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.pytorch.placement import Placement


@dataclass(eq=False)
class IndiceData:
    source: Placement
    target: Placement
    spatial_shape: Sequence[int]
    out_spatial_shape: Sequence[int]
    algo: ConvAlgo
    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    # From the output's sites to the input's as they were then: `Domain.onto` and its arguments.
    way_back: tuple[Domain, Domain, Geometry, bool] | None

    @property
    def is_subm(self) -> bool:
        return self.way_back is None

    @property
    def indices(self) -> Tensor:
        return self.source.indices

    @property
    def out_indices(self) -> Tensor:
        return self.target.indices
