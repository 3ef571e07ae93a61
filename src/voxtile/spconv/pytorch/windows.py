"""What convolutions and pools share: their geometry, their output's sites and their keys."""

import copy
import math
from collections.abc import Hashable, Sequence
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
    subm = False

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
        self._last_window: tuple[Any, Geometry] = None, geometry
        small = math.prod(self.kernel_size) <= 32
        self.algo = algo or (ConvAlgo.MaskImplicitGemm if small else ConvAlgo.Native)

    def _count_voxels(self, device: torch.device | str | None = None) -> None:
        self.register_buffer(VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))
        self._register_load_state_dict_pre_hook(_default_voxel_count)

    def get_max_num_voxels(self) -> Tensor | None:
        return self._buffers.get(VOXEL_COUNT)

    def _geometry(self, kernel: Sequence[int]) -> Geometry:
        """Users may edit the attributes. spconv ignores a submanifold stride and padding."""
        window = kernel, self.stride, self.padding, self.dilation
        seen, geometry = self._last_window
        if window != seen:
            if self.subm:
                geometry = Geometry.centred(self.ndim, kernel, self.dilation)
            else:
                geometry = Geometry.of(self.ndim, *window)
            self._last_window = copy.deepcopy(window), geometry
        return geometry

    def _output(
        self, x: SparseConvTensor, features: Tensor, near: Located, step: Step, geometry: Geometry
    ) -> SparseConvTensor:
        """The features at the step's end, with their own `indice_dict` and this layer's record."""
        out, key, far = x.replace_feature(features), self.indice_key, step.domain
        if far is not near.domain:
            out._placement, out.spatial_shape = Placement.on(far), [*far.sites.grid[1:]]
            if self._buffers and (most := self.get_max_num_voxels()) is not None:
                most.clamp_(min=features.shape[0])
        records = out.indice_dict = x.indice_dict.copy()
        if key in records:
            if not (self.subm and records[key].is_subm):
                raise Misuse(
                    f"indice_key {key!r} is taken: only submanifold layers may share a key"
                )
        elif key is not None:
            records[key] = IndiceData(
                x._placement, out._placement, near, far, geometry, step.to_fine, self.algo
            )
        return out

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}, indice_key={self.indice_key!r}"
        )
