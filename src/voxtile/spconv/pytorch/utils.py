"""The voxeliser that takes tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from voxtile.runtime.compiling import untraced
from voxtile.sparse.capped.ops import bin_points, checked_binning
from voxtile.sparse.geometry import key_strides
from voxtile.sparse.lattice import Lattice, check_extents, checked_clouds, voxel_sizes
from voxtile.sparse.segments import rows_or_fill
from voxtile.spconv.errors import Misuse


class PointToVoxel:
    """Capped voxelization. Coordinates and attributes list the axes in reverse: z, y, x."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim, self.device = len(vsize_xyz), torch.device(device)
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        # spconv holds the sizes and the range in float32, and rounds the grid to the nearest cell.
        sizes = np.array(voxel_sizes(vsize_xyz, num_point_features), np.float32)
        corners = np.array(list(map(float, coors_range_xyz)), np.float32)
        low, high = corners[: self.ndim], corners[self.ndim :]
        if len(high) != self.ndim or not (np.isfinite(corners).all() and (low < high).all()):
            raise ValueError(
                f"coors_range_xyz needs {self.ndim} lower bounds and then {self.ndim} upper ones, "
                f"got {coors_range_xyz!r}"
            )
        shape = tuple(int(cells + 0.5) for cells in ((high - low) / sizes).tolist())
        lattice = Lattice(tuple(low.tolist()), tuple(sizes.tolist()), shape)
        check_extents(shape, 1, lattice.sizes)
        reversed_axes = tuple(range(self.ndim))[::-1]
        caps = max_num_voxels, max_num_points_per_voxel
        self._binning = checked_binning(lattice, *caps, reversed_axes)
        self.vsize, self.grid_size = list(lattice.sizes[::-1]), list(shape[::-1])
        self.grid_stride = key_strides(shape[::-1])
        self.coors_range = [*low[::-1].tolist(), *high[::-1].tolist()]

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """float32 points [M, max_points, F], int32 coordinates [M, D] and int32 counts [M]."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    @untraced
    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also each point's voxel, or -1. With `empty_mean`, a voxel is padded with its mean."""
        (cloud,) = checked_clouds("pc", pc)
        if cloud.shape[1] != self.num_point_features or cloud.device.type != self.device.type:
            raise Misuse(
                f"pc must be [N, {self.num_point_features}] on {self.device}, "
                f"got shape {tuple(cloud.shape)} on {cloud.device}"
            )
        cloud = cloud.detach() if cloud.requires_grad else cloud
        points, coords, counts, rows, _ = bin_points(cloud, self._binning)
        points = points.float()
        if empty_mean:
            filled = counts[:, None, None]
            is_point = torch.arange(points.shape[1], device=points.device)[:, None] < filled
            points = points.where(is_point, points.sum(1, keepdim=True) / filled)
        return points, coords, counts, rows


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Each point's copy of its voxel's row."""
    return rows_or_fill(seg_res_features, pc_voxel_id.to(seg_res_features.device), invalid_value)
