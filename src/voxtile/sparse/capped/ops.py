"""The public capped voxelization: its checks, batches and gradient."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from voxtile.arguments import integers
from voxtile.dtypes import widened
from voxtile.runtime import device
from voxtile.runtime.compiling import untraced
from voxtile.runtime.cpu import suits_cpu_kernels
from voxtile.sparse.capped import host
from voxtile.sparse.capped.bins import SAMPLE, Binning, Bins
from voxtile.sparse.checks import check_floats
from voxtile.sparse.geometry import MAX_SITES
from voxtile.sparse.lattice import (
    Bounds,
    Clouds,
    Lattice,
    Lengths,
    check_extents,
    checked_clouds,
    voxel_sizes,
)
from voxtile.sparse.segments import rows_or_fill
from voxtile.sparse.tensor import SparseTensor

MAX_POINTS = 4096  # on a GPU, a point's work grows with this


@dataclass(frozen=True, eq=False)
class CappedVoxels:
    """What `voxelize_capped` returns. Each sample's voxels come in order of first appearance."""

    points: Tensor  # [voxels, max_points, F], in input order and padded with zeros
    coords: Tensor  # int32 [voxels, 1 + D], batch first
    counts: Tensor  # int32 [voxels]: the points kept
    rows: Tensor  # int64 [N]: each point's voxel, even if that had no room for it, or -1
    shape: tuple[int, ...]
    batch_size: int

    @cached_property
    def tensor(self) -> SparseTensor:
        """The mean of each voxel's kept points."""
        means = self.points.sum(1, dtype=widened(self.points.dtype)) / self.counts[:, None]
        return SparseTensor(means.to(self.points.dtype), self.coords, self.shape, self.batch_size)


@untraced
def voxelize_capped(
    points: Clouds,
    voxel_size: Lengths,
    bounds: Bounds,
    max_points: int,
    max_voxels: int | None = None,
) -> CappedVoxels:
    """The first `max_points` points in each of the first `max_voxels` voxels of each cloud.

    Cells are those of `voxelize`. Once there are `max_voxels`, later points still join them.
    """
    clouds = checked_clouds("points", points)
    lattice = Lattice.within(bounds, voxel_sizes(voxel_size, clouds[0].shape[1]))
    check_extents(lattice.shape, len(clouds), lattice.sizes)
    binning = checked_binning(lattice, max_voxels, max_points, (SAMPLE, *range(len(lattice.shape))))
    parts = [bin_points(cloud, binning, sample) for sample, cloud in enumerate(clouds)]
    if len(parts) == 1:
        return CappedVoxels(*parts[0][:4], lattice.shape, 1)
    starts = accumulate((len(part.counts) for part in parts), initial=0)
    rows = [
        (p.rows + start).where(p.rows >= 0, -1) for p, start in zip(parts, starts, strict=False)
    ]
    padded, coords, counts = (torch.cat([part[:3][field] for part in parts]) for field in range(3))
    return CappedVoxels(padded, coords, counts, torch.cat(rows), lattice.shape, len(parts))


def checked_binning(
    lattice: Lattice, max_voxels: int | None, max_points: int, columns: tuple[int, ...]
) -> Binning:
    most = MAX_SITES if max_voxels is None else max_voxels
    voxels, points = integers("the caps on voxels and points", (most, max_points))
    if voxels < 0 or not 1 <= points <= MAX_POINTS:
        raise ValueError(
            f"the cap on voxels must be 0 or more, and that on points lie in 1..{MAX_POINTS}, "
            f"got {voxels} and {points}"
        )
    return Binning(lattice, voxels, points, columns)


def bin_points(cloud: Tensor, binning: Binning, sample: int = 0) -> Bins:
    check_floats("points", cloud)
    path: ModuleType = host
    if device.kernel_chip(cloud.device) is not None:
        path = device.kernels("sparse.capped.kernels")
    elif suits_cpu_kernels(cloud):
        path = device.kernels("sparse.capped.cpu_kernels")
    tracked = cloud.requires_grad and torch.is_grad_enabled()
    made: Bins = path.bin_points(cloud.detach(), binning, sample, tracked)
    return made._replace(points=_Seated.apply(cloud, made)) if tracked else made


class _Seated(torch.autograd.Function):
    """Ties the padded points to the cloud that they were copied from."""

    @staticmethod
    def forward(ctx: Any, cloud: Tensor, made: Bins) -> Tensor:
        ctx.save_for_backward(made.places)
        return made.points.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return rows_or_fill(grad.flatten(0, 1), ctx.saved_tensors[0], 0), None
