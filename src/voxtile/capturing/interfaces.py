"""The two kinds of sparse tensor that a captured model may take and give."""

from typing import Any

import torch
from torch import Tensor

from voxtile.sparse.geometry import Grid
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.tensor import SparseTensor
from voxtile.spconv.pytorch.core import SparseConvTensor, locate
from voxtile.spconv.pytorch.placement import Placement

Sparse = SparseTensor | SparseConvTensor


def contents(x: Sparse) -> tuple[Tensor, Grid, torch.dtype]:
    """The coordinates, which may be unchecked, their grid, and the dtype that users see."""
    if isinstance(x, SparseTensor):
        domain = x.domain
        return domain.on_stream().coords, domain.sites.grid, domain.coords_dtype
    if not isinstance(x, SparseConvTensor):
        raise TypeError(
            f"a captured model takes a SparseTensor or a SparseConvTensor, got {type(x).__name__}"
        )
    return x.indices, tuple(map(int, (x.batch_size, *x.spatial_shape))), x.indices.dtype


def domain_in(x: Sparse) -> Any:
    return x.domain if isinstance(x, SparseTensor) else locate(x).domain


def on(kind: type, domain: Domain, features: Tensor) -> Sparse:
    if issubclass(kind, SparseTensor):
        return SparseTensor.on(domain, features)
    return SparseConvTensor.on(Placement.on(domain), features)


def with_features(x: Sparse, kind: type, features: Tensor) -> Sparse:
    if isinstance(x, SparseConvTensor) and issubclass(kind, SparseConvTensor):
        return x.replace_feature(features)
    return on(kind, domain_in(x), features)
