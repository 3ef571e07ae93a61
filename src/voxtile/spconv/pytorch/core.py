"""spconv's sparse tensor, all of whose parts may be assigned or edited."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

from voxtile.runtime.compiling import untraced
from voxtile.sparse.combine import prune
from voxtile.sparse.tensor import SparseTensor, check_features
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.placement import Located, Placement
from voxtile.spconv.pytorch.records import IndiceData


class SparseConvTensor:
    """Features [N, C] at indices [N, 1 + D]. Their rows are compared only when a layer runs."""

    # Callers copy these from tensor to tensor. Nothing here reads them.
    grid: Tensor | None = torch.empty(0, device="cpu")
    thrust_allocator: Any = None
    int8_scale: Any = None
    _timer: Any = None
    is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[Any],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        self.spatial_shape = [int(size) for size in spatial_shape]
        self.batch_size = int(batch_size)
        columns = 1 + len(self.spatial_shape)
        if features.dim() != 2 or indices.shape[1:] != (columns,) or self.batch_size < 1:
            raise Misuse(
                f"spatial_shape {self.spatial_shape} needs features [N, C], indices [N, {columns}] "
                f"and a batch_size of 1 or more, got {tuple(features.shape)}, "
                f"{tuple(indices.shape)} and {self.batch_size}"
            )
        if indices.dtype not in (torch.int32, torch.int64):
            raise Misuse(f"indices must be int32 or int64, got {indices.dtype}")
        self._features, self._placement = features, Placement.of(indices)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.voxel_num, self.benchmark, self.force_algo = voxel_num, benchmark, force_algo
        self.benchmark_record: dict[str, Any] = {}
        if grid is not None:
            self.grid = grid

    @staticmethod
    def on(placement: Placement, features: Tensor) -> "SparseConvTensor":
        """At located sites, whose indices nobody needs to see yet."""
        assert placement.located is not None
        batch_size, *shape = placement.located.grid
        stand_in = torch.empty(0, 1 + len(shape), dtype=torch.int32, device=features.device)
        x = SparseConvTensor(features, stand_in, [0] * len(shape), 1)
        x._placement, x.batch_size, x.spatial_shape = placement, batch_size, shape
        return x

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The sites of a [B, *shape, C] tensor at which any channel is not zero, sorted."""
        native = SparseTensor.from_dense(x.movedim(-1, 1))
        return cls(native.features, native.coords, native.shape, native.batch_size)

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._features = features

    @property
    def indices(self) -> Tensor:
        return self._placement.indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self._placement = Placement.of(indices)

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A new tensor that shares the indices and the `indice_dict`."""
        twin = object.__new__(SparseConvTensor)
        twin.__dict__ = self.__dict__.copy()
        twin._features, twin.spatial_shape = feature, [*self.spatial_shape]
        return twin

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":
        picked = self.replace_feature(self._features[valid_indices])
        picked.indices, picked.indice_dict = self.indices[valid_indices], {}
        return picked

    def find_indice_pair(self, key: Hashable) -> IndiceData | None:
        return self.indice_dict.get(key)

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def __add__(self, other: "SparseConvTensor | Tensor") -> "SparseConvTensor":
        addend = other.features if isinstance(other, SparseConvTensor) else other
        return self.replace_feature(self._features + addend)

    __radd__ = __add__

    @untraced
    def dense(self, channels_first: bool = True) -> Tensor:
        """[B, C, *shape] or [B, *shape, C]. A site's last row wins, and negative indices wrap."""
        x, located = native(self)
        if located.shift:
            sizes = located.coords.new_tensor(located.grid)
            if ((located.coords < -sizes) | (located.coords >= sizes)).any():
                raise IndexError(f"indices lie outside batch_size and shape {located.grid}")
            x = SparseTensor(x.features, located.coords % sizes, located.grid[1:], located.grid[0])
        if x.domain.sites.has_duplicates:
            owners, order, offsets = x.domain.on_stream().duplicates
            last = order[offsets[owners + 1] - 1]
            x = prune(x, last == torch.arange(len(last), device=last.device))
        return x.dense() if channels_first else x.dense().movedim(1, -1).contiguous()

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def locate(x: SparseConvTensor) -> Located:
    """The native sites of the tensor as it is now, which its features fit."""
    located = x._placement.locate((x.batch_size, *x.spatial_shape))
    check_features(x._features, located.domain.sites)
    return located


def native(x: SparseConvTensor) -> tuple[SparseTensor, Located]:
    check_tensor(x)
    located = locate(x)
    return SparseTensor.on(located.domain, x._features), located


def check_tensor(x: SparseConvTensor) -> None:
    if not isinstance(x, SparseConvTensor):
        raise TypeError(f"input must be a SparseConvTensor, got {type(x).__name__}")
