"""The voxelisers that take NumPy arrays.

`VoxelGenerator` must stay absent: where it imports, OpenPCDet switches to spconv 1.x's calls.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from voxtile.spconv import tensorview
from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.utils import PointToVoxel

Results = tuple[tensorview.Tensor, ...]


class _Point2VoxelCPU:
    ndim: int

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self.ndim:
            raise Misuse(f"vsize_xyz needs {self.ndim} sizes, got {vsize_xyz!r}")
        self._voxeliser = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._voxeliser.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> Results:
        """The padded points, the coordinates with their axes reversed, and the counts."""
        return self._run(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> Results:
        return self._run(points, empty_mean=True)

    def _run(self, points: tensorview.Tensor, empty_mean: bool) -> Results:
        if not isinstance(points, tensorview.Tensor):
            raise TypeError(f"points must come from tensorview.from_numpy, got {type(points)}")
        # PyTorch takes neither a reversed nor a read-only array.
        cloud = torch.from_numpy(np.require(points.numpy_view(), requirements=["C", "W"]))
        results = self._voxeliser(cloud, empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(result.numpy()) for result in results)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    ndim = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    ndim = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    ndim = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    ndim = 4


def rbbox_iou(*args: Any, **kwargs: Any) -> NoReturn:
    """As in spconv's wheels, the box operators import but do not run."""
    raise NotImplementedError("voxtile has no operators on rotated boxes")


rbbox_intersection = rbbox_iou
