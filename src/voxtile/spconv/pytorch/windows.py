"""What convolutions and pools share: their geometry, their output's sites and their keys."""

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.domain import Step
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.core import SparseConvTensor
from voxtile.spconv.pytorch.modules import SparseModule
from voxtile.spconv.pytorch.placement import Located, Placement
from voxtile.spconv.pytorch.records import IndiceData

VOXEL_COUNT = "max_num_voxels_during_training"


def _default_voxel_count(state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    state_dict.setdefault(prefix + VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))


class Windowed(SparseModule):
    def __init__(
        self,
        ndim: int,
        window: tuple[PerAxis, PerAxis, PerAxis, PerAxis],
        indice_key: Hashable,
        algo: ConvAlgo | None,
        name: str | None,
    ) -> None:
        SparseModule.__init__(self, name)
        self.ndim, self.indice_key = ndim, indice_key
        geometry = Geometry.of(ndim, *window)
        self.kernel_size, self.stride, self.padding, self.dilation = map(list, geometry)
        small = math.prod(self.kernel_size) <= 32
        self.algo = algo or (ConvAlgo.MaskImplicitGemm if small else ConvAlgo.Native)

    def _count_voxels(self, device: torch.device | str | None = None) -> None:
        self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))
        self._register_load_state_dict_pre_hook(_default_voxel_count)

    def get_max_num_voxels(self) -> Tensor | None:
        return self._buffers.get(VOXEL_COUNT)

    def _geometry(self, kernel_size: PerAxis) -> Geometry:
        return Geometry.of(self.ndim, kernel_size, self.stride, self.padding, self.dilation)

    def _reach(
        self, located: Located, geometry: Geometry, shape: tuple[int, ...], to_fine: bool
    ) -> tuple[Step, Geometry]:
        """The step to the sites of `shape` that the input reaches, and its native geometry."""
        if located.shift:
            geometry = geometry.from_shifted(located.shift, to_fine)
        return located.domain.reach(geometry, (located.grid[0], *shape), to_fine), geometry

    def _on_new_sites(
        self, x: SparseConvTensor, features: Tensor, near: Located, step: Step, geometry: Geometry
    ) -> SparseConvTensor:
        out = x.replace_feature(features)
        out._placement = Placement.on(step.domain)
        out.spatial_shape = list(step.domain.sites.grid[1:])
        self._record(x, out, (step.domain, near.domain, geometry, not step.to_fine))
        most = self._buffers.get(VOXEL_COUNT)
        if most is not None:
            most.clamp_(min=features.shape[0])
        return out

    def _record(self, x: SparseConvTensor, out: SparseConvTensor, way_back: Any) -> None:
        """Give `out` its own `indice_dict`, with this layer's record in it."""
        key, out.indice_dict = self.indice_key, x.indice_dict.copy()
        if key is None:
            return
        known = out.indice_dict.get(key)
        if known is None:
            ends = x._placement, out._placement, list(x.spatial_shape), list(out.spatial_shape)
            window = self.kernel_size, self.stride, self.padding, self.dilation
            out.indice_dict[key] = IndiceData(*ends, self.algo, *window, way_back)
        elif way_back is not None or known.way_back is not None:
            raise Misuse(f"indice_key {key!r} is taken: only submanifold layers may share a key")

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, indice_key={self.indice_key!r}"
        )
