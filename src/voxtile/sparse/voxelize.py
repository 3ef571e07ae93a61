"""Points to voxels and back. The same operations run on every device, and give the same bits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.runtime.compiling import untraced
from voxtile.sparse.checks import check_batch
from voxtile.sparse.geometry import MAX_AXIS_SIZE, MAX_CELLS, checked_grid, linear_keys
from voxtile.sparse.lattice import (
    Bounds,
    Clouds,
    Lattice,
    Lengths,
    check_extents,
    checked_clouds,
    voxel_sizes,
)
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.segments import Segments
from voxtile.sparse.tensor import SparseTensor


@dataclass(frozen=True, eq=False)
class Voxels:
    """What `voxelize` returns. It unpacks as `tensor, rows`."""

    tensor: SparseTensor
    origin: Tensor  # the position of the grid's lowest corner
    members: Segments  # voxel v holds the points members.order[offsets[v]:offsets[v + 1]]

    @property
    def rows(self) -> Tensor:
        """Each point's row in `tensor`, or -1 for a dropped point: int64 [points]."""
        return self.members.owners

    @property
    def counts(self) -> Tensor:
        """The number of points in each voxel."""
        return self.members.offsets.diff()

    def to_points(self, values: Tensor, fill: float = 0) -> Tensor:
        """Each point's copy of its voxel's row of `values`. Dropped points get `fill`."""
        if values.dim() == 0 or len(values) != len(self.tensor.features):
            raise ValueError(
                f"values needs one row for each of {len(self.tensor.features)} voxels, "
                f"got shape {tuple(values.shape)}"
            )
        return self.members.spread(values, fill)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.tensor, self.rows))


@untraced
def voxelize(
    points: Clouds,
    voxel_size: Lengths,
    bounds: Bounds | None = None,
    *,
    features: Clouds | None = None,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    reduce: Literal["mean", "max"] = "mean",
) -> Voxels:
    """Gather points [N, 3 + attributes] into voxels, which come sorted.

    A point's cell is floor((position - low) / voxel_size), in the points' own precision and at
    least float32. `bounds` is (low, high); without it, the grid starts at the lowest corner of the
    points and holds them all. A point outside the grid, or at a non-finite position, is dropped.
    A `voxel_size` of 1 to 4 values takes that many leading columns as the position.

    A voxel's features are the mean or max of its points' `features`, by default all their columns.
    For a batch, pass a list of clouds, or each point's sample as `batch`.
    """
    if reduce not in ("mean", "max"):
        raise ValueError(f'reduce must be "mean" or "max", got {reduce!r}')
    cloud = _joined("points", points)
    values = cloud if features is None else _joined("features", features)
    if (len(values), values.device) != (len(cloud), cloud.device):
        raise ValueError(
            f"features has {len(values)} rows on {values.device} "
            f"for {len(cloud)} points on {cloud.device}"
        )
    samples, batch_size = _samples(points, cloud, batch, batch_size)
    sizes = voxel_sizes(voxel_size, cloud.shape[1])
    positions = cloud.detach()[:, : len(sizes)].to(widened(cloud.dtype))
    cells, kept, origin, shape = _cells(positions, sizes, bounds)

    coords = torch.cat([samples[:, None], cells], dim=1)
    limits = torch.cat([_extreme(samples, 0, "amax")[None] + 1, shape])
    keys, order = torch.sort(torch.where(kept, linear_keys(coords, limits), MAX_CELLS), stable=True)
    real = keys != MAX_CELLS
    ranks = (real & (keys.diff(prepend=keys.new_full((1,), -1)) != 0)).cumsum(0) - 1
    facts = _extreme(ranks, -1, "amax") + 1, real.sum(), _extreme(samples, 0, "amin")
    count, survivors, lowest, used, *extents = torch.cat([torch.stack(facts), limits]).tolist()

    batch_size = used if batch_size is None else batch_size
    if lowest < 0 or (len(cloud) and used > batch_size):
        raise ValueError(f"batch must lie in 0..{batch_size - 1}, got {lowest}..{used - 1}")
    check_extents(extents, batch_size, sizes)
    rows = torch.empty_like(ranks).scatter_(0, order, torch.where(real, ranks, -1))
    offsets = torch.searchsorted(ranks[:survivors], torch.arange(count + 1, device=cloud.device))
    members = Segments(rows, order[:survivors], offsets)
    domain = Domain.trusted(coords[order[offsets[:-1]]].int(), checked_grid(batch_size, extents))
    merged = members.reduce(values, reduce, torch.float64)
    return Voxels(SparseTensor.on(domain, merged), origin, members)


def _joined(name: str, clouds: Clouds) -> Tensor:
    parts = checked_clouds(name, clouds)
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _samples(
    points: Clouds, cloud: Tensor, batch: Tensor | None, batch_size: int | None
) -> tuple[Tensor, int | None]:
    """Each point's sample, and the batch size where that is known without a host read."""
    if batch is None:
        parts = [points] if isinstance(points, Tensor) else points
        runs = [cloud.new_full((len(p),), i, dtype=torch.long) for i, p in enumerate(parts)]
        return torch.cat(runs), len(parts) if batch_size is None else batch_size
    if not isinstance(points, Tensor):
        raise ValueError("give a list of clouds or batch, not both")
    check_batch(batch, cloud)
    return batch.long(), batch_size


def _extreme(values: Tensor, initial: float, which: str) -> Tensor:
    """The "amin" or "amax" over rows, of which there may be none."""
    extreme: Tensor = getattr(values, which)(0) if len(values) else values.sum(0) + initial
    return extreme


def _sent(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _cells(
    positions: Tensor, sizes: tuple[float, ...], bounds: Bounds | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each point's cell, whether it is kept, and the grid's origin and shape, all on the device."""
    kept = positions.isfinite().all(1)
    if bounds is None:
        lowest = _extreme(torch.where(kept[:, None], positions, math.inf), 0, "amin")
        origin = lowest.nan_to_num(posinf=0)
    else:
        lattice = Lattice.within(bounds, sizes)
        origin = _sent(lattice.origin, positions.dtype, positions.device)
        shape = _sent(lattice.shape, torch.int64, positions.device)
    # Dividing by a tensor is exactly rounded. On a GPU, a scalar would become a reciprocal.
    quotients = (positions - origin) / _sent(sizes, positions.dtype, positions.device)
    cells = torch.where(kept[:, None], quotients, -1).floor().clamp(-1, 2 * MAX_AXIS_SIZE).long()
    if bounds is None:
        return cells, kept, origin, _extreme(cells, -1, "amax") + 1
    return cells, ((cells >= 0) & (cells < shape)).all(1), origin, shape
