"""Points to voxels and back. Every device gives the same bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from voxtile.dtypes import FLOATS
from voxtile.runtime import device
from voxtile.runtime.compiling import untraced
from voxtile.sparse.checks import check_batch, check_samples
from voxtile.sparse.geometry import checked_grid
from voxtile.sparse.grouping import host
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
    lattice = None if bounds is None else Lattice.within(bounds, sizes)
    on_chip = device.kernel_chip(cloud.device) is not None and cloud.dtype in FLOATS and len(cloud)
    group = device.kernels("sparse.grouping.kernels").group if on_chip else host.group
    members, coords, origin, shape, used = group(cloud.detach(), samples, sizes, lattice)

    batch_size = used.stop if batch_size is None else batch_size
    if len(cloud):
        check_samples(used.start, used.stop - 1, batch_size)
    check_extents(shape, batch_size, sizes)
    domain = Domain.trusted(coords, checked_grid(batch_size, shape))
    merged = members.reduce(values, reduce, torch.float64)
    return Voxels(SparseTensor.on(domain, merged), origin, members)


def _joined(name: str, clouds: Clouds) -> Tensor:
    parts = checked_clouds(name, clouds)
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _samples(
    points: Clouds, cloud: Tensor, batch: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, int | None]:
    """Each point's sample unless all are 0, and the batch size if that needs no host read."""
    if batch is None and isinstance(points, Tensor):
        return None, 1 if batch_size is None else batch_size
    if batch is None:
        runs = [cloud.new_full((len(p),), i, dtype=torch.long) for i, p in enumerate(points)]
        return torch.cat(runs), len(points) if batch_size is None else batch_size
    if not isinstance(points, Tensor):
        raise ValueError("give a list of clouds or batch, not both")
    check_batch(batch, cloud)
    return batch.long(), batch_size
