"""The sparse tensor: a matrix of features whose rows lie at sites of a grid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from voxtile.runtime.compiling import is_tracing_sites, traceable, untraced
from voxtile.sparse.geometry import MAX_SITES, Grid, checked_grid, within_limits
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.rulebook.sites import Sites
from voxtile.sparse.rulebook.traced import TracedDomain, domain_of, rows_operator


def check_matrix(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != 2:
        raise ValueError(f"{name} must have 2 dimensions, got shape {tuple(value.shape)}")


def check_features(features: Tensor, sites: Sites) -> None:
    if not isinstance(features, Tensor) or len(shape := features.shape) != 2:
        check_matrix("features", features)
    elif shape[0] != sites.rows:
        raise ValueError(f"features has {shape[0]} rows for {sites.rows} rows of coords")
    elif features.device != sites.device:
        raise ValueError(f"features is on {features.device} but coords is on {sites.device}")


def checked_domain(coords: Tensor, grid: Grid) -> Domain:
    """The sites at a user's coordinates."""
    check_matrix("coords", coords)
    rows, columns = coords.shape
    if coords.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"coords must be int32 or int64, got {coords.dtype}")
    if columns != len(grid):
        raise ValueError(
            f"coords needs {len(grid)} columns, the batch index and one for each axis of "
            f"shape {grid[1:]}, got {columns}"
        )
    if rows > MAX_SITES:
        raise ValueError(f"coords has {rows} rows, and the limit is 2**29")
    if is_tracing_sites():
        return TracedDomain.at(coords, grid, coords.dtype)
    return Domain.checked(coords, within_limits(grid))


class SparseTensor:
    """Features [N, C] at coords [N, 1 + D] in `batch_size` grids of `shape`, for D from 1 to 4.

    A row of `coords` is the sample's index, then the position on each axis, as int32 or int64.
    A site may occur more than once. One outside the grid raises ValueError. The coordinates are
    copied, and on a GPU checking them costs one host read.
    """

    __slots__ = ("__weakref__", "_domain", "_features")

    @traceable
    def __init__(
        self, features: Tensor, coords: Tensor, shape: Sequence[int], batch_size: int
    ) -> None:
        self._domain = checked_domain(coords, checked_grid(batch_size, shape))
        check_features(features, self._domain.sites)
        self._features = features

    @staticmethod
    def on(domain: Domain, features: Tensor) -> "SparseTensor":
        """For operators, whose features are known to fit the sites."""
        tensor = object.__new__(SparseTensor)
        tensor._features, tensor._domain = features, domain
        return tensor

    @staticmethod
    @untraced
    def from_dense(dense: Tensor) -> "SparseTensor":
        """The sites of a [B, C, *shape] tensor at which any channel is not zero, sorted."""
        if dense.dim() < 3:
            raise ValueError(f"dense must be [B, C, *shape], got shape {tuple(dense.shape)}")
        grid = checked_grid(dense.shape[0], dense.shape[2:])
        coords = torch.nonzero((dense != 0).any(1))
        features = dense.movedim(1, -1)[coords.unbind(1)]
        return SparseTensor.on(Domain.trusted(coords.int(), grid), features)

    @property
    def domain(self) -> Domain:
        """In a graph that the compiler traces, a stand-in with the same methods."""
        domain: Any = self._domain
        if type(domain) is Domain:
            if is_dynamo_compiling() and is_tracing_sites():
                domain = TracedDomain.at(
                    domain.sites.coords, domain.sites.grid, domain.coords_dtype
                )
        elif not is_dynamo_compiling():
            domain = self._domain = domain.settled()
        return domain  # type: ignore[no-any-return]

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"_features": self._features, "domain": self.domain}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._features, self._domain = state[1]["_features"], state[1]["domain"]

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def coords(self) -> Tensor:
        """A copy of the coordinates. To move sites, make a new SparseTensor."""
        domain = self.domain
        sites = domain.sites if is_dynamo_compiling() else domain.on_stream()
        return sites.coords.to(domain.coords_dtype, copy=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._domain.sites.grid[1:]

    @property
    def batch_size(self) -> int:
        return self._domain.sites.grid[0]

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features at the same sites. The two tensors share their rulebooks."""
        domain = self.domain
        check_features(features, domain.sites)
        return SparseTensor.on(domain, features)

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """As `Tensor.to`. The coordinates follow the features' device."""
        features = self._features.to(*args, **kwargs)
        if features.device == self.device:
            return SparseTensor.on(self.domain, features)
        return SparseTensor(features, self.coords.to(features.device), self.shape, self.batch_size)

    @traceable
    def dense(self) -> Tensor:
        """A contiguous [B, C, *shape] tensor, zero away from the sites. Duplicates are summed."""
        domain: Any = self.domain
        if isinstance(domain, TracedDomain):
            dense: Tensor = torch.ops.voxtile.dense(self._features, domain.handle)
        else:
            dense = domain.on_stream().dense(self._features)
        return dense

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return (
            f"SparseTensor(sites={rows}, channels={channels}, shape={self.shape}, "
            f"batch_size={self.batch_size}, dtype={self.dtype}, device={self.device})"
        )


def check_sparse(name: str, value: SparseTensor) -> None:
    if not isinstance(value, SparseTensor):
        raise TypeError(f"{name} must be a SparseTensor, got {type(value).__name__}")


rows_operator(
    "dense",
    "Tensor handle",
    lambda rows, handle: domain_of(handle).on_stream().dense(rows),
    lambda rows, handle: rows.new_empty(handle.shape[2], rows.shape[1], *handle.shape[3:]),
)
