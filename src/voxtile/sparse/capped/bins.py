"""What both paths of capped voxelization take and give."""

from typing import NamedTuple

from torch import Tensor

from voxtile.sparse.lattice import Lattice

MAX_SEATS = 2**30
SAMPLE = -1  # in `Binning.columns`


class Binning(NamedTuple):
    lattice: Lattice
    max_voxels: int
    max_points: int
    columns: tuple[int, ...]  # the axis that each column of the coordinates holds, or SAMPLE


class Bins(NamedTuple):
    points: Tensor  # [voxels, max_points, F], padded with zeros
    coords: Tensor  # int32 [voxels, columns]
    counts: Tensor  # int32 [voxels]
    rows: Tensor  # int64 [N]: each point's voxel or -1, whether or not the voxel had room for it
    places: Tensor | None  # int64 [N]: each point's row in points.flatten(0, 1), or -1


def checked_seats(voxels: int, max_points: int) -> int:
    if voxels * max_points > MAX_SEATS:
        raise ValueError(
            f"{voxels} voxels of {max_points} points each pass the limit of 2**30 in all. "
            "Lower the cap on voxels or on points"
        )
    return voxels * max_points
