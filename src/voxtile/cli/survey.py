"""A classified LAS file as a task: cut into tiles, of which one region is held out."""

import math
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from voxtile.cli.task import Cloud, Task
from voxtile.io import read_points
from voxtile.sparse.voxelize import voxelize

TILE_POINTS = 16384
LEAST_POINTS = 1000
FIELDS = "intensity", "return_number", "number_of_returns", "classification"
# The standard classes of the ASPRS LAS specification.
NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    17: "bridge deck",
    18: "high noise",
}


def _tiles(plan: Tensor, rows: Tensor, cuts: int) -> list[Tensor]:
    """Halve the points across their longer side, `cuts` times over. Adjacent tiles stay close."""
    if cuts == 0:
        return [rows]
    own = plan[rows]
    order = own[:, (own.amax(0) - own.amin(0)).argmax()].argsort(stable=True)
    return [tile for half in rows[order].tensor_split(2) for tile in _tiles(plan, half, cuts - 1)]


def _spacing(plan: Tensor) -> float:
    """The usual distance between a tile's points, seen from above."""
    sample = plan[:: len(plan) // 256 + 1]
    neighbours = 8
    radius = torch.cdist(sample, plan).kthvalue(neighbours + 1).values.median()
    return float(radius) * math.sqrt(math.pi / neighbours)


def _cloud(tile: Tensor, labels: Tensor, voxel_size: float) -> Cloud:
    """Features that need no knowledge of the site: heights above the lowest points nearby."""
    positions = tile[:, :3].float()
    depth = -positions[:, 2:]
    columns = [tile[:, 3:4], tile[:, 4:5] >= tile[:, 5:6], tile[:, 5:6] > 1]
    for width in 1, 2, 4, 16:
        cells = voxelize(positions, [width * voxel_size] * 2, features=depth, reduce="max")
        height = cells.to_points(cells.tensor.features) - depth
        columns.append(torch.log1p(100 * height / voxel_size) / 2)
    return Cloud(positions, torch.cat([column.float() for column in columns], dim=1), labels)


def survey_task(path: Path, voxel_size: float | None) -> Task:
    if path.suffix.lower() not in (".las", ".laz"):
        raise ValueError(f"{path}: the demo learns the classes of a LAS or LAZ file")
    points = read_points(path, fields=FIELDS)
    codes, labels = points[:, -1].long().unique(return_inverse=True)
    if len(codes) < 2 or len(points) < LEAST_POINTS:
        raise ValueError(
            f"{path} has {len(points)} points of classes {codes.tolist()}; "
            f"the demo needs {LEAST_POINTS} points and two classes"
        )
    points[:, :3] -= points[:, :3].median(0).values  # survey coordinates do not fit float32
    points[:, 3] /= points[:, 3].mean().clamp(min=1)
    cuts = max(math.ceil(math.log2(len(points) / TILE_POINTS)), 2)
    tiles = _tiles(points[:, :2], torch.arange(len(points)), cuts)
    training, held_out = tiles[: len(tiles) * 3 // 4], tiles[len(tiles) * 3 // 4 :]
    size = voxel_size or _spacing(points[training[0], :2])
    if size == 0:
        raise ValueError(f"{path}: most points lie above one another, so give --voxel-size")
    random = Random(0)

    def sample() -> Cloud:
        rows, angle = random.choice(training), random.uniform(0, 2 * math.pi)
        tile, (cos, sin) = points[rows], (math.cos(angle), math.sin(angle))
        tile[:, :2] = tile[:, :2] @ tile.new_tensor([[cos, sin], [-sin, cos]])
        return _cloud(tile, labels[rows], size)

    return Task(
        f"three quarters of {path.name} ({len(points):,} points); testing on the fourth",
        [NAMES.get(code, f"class {code}") for code in codes.tolist()],
        size,
        sample,
        [_cloud(points[rows], labels[rows], size) for rows in held_out],
    )
