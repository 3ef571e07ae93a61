"""A simulated street, scanned by casting the rays of a spinning LiDAR. Lengths are in metres."""

import math
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.cli.task import Cloud, Task

CLASSES = ["road", "sidewalk", "building", "car", "tree", "pole", "person"]
ROAD, SIDEWALK, BUILDING, CAR, TREE, POLE, PERSON = range(len(CLASSES))
REACH = 30.0
SENSOR_HEIGHT = 1.9


class Solid(NamedTuple):
    label: int
    centre: tuple[float, float, float]
    half_size: tuple[float, float, float]
    round: bool = False  # an ellipsoid, or else a box


def _standing(label: int, x: float, y: float, length: float, width: float, height: float) -> Solid:
    return Solid(label, (x, y, height / 2), (length / 2, width / 2, height / 2))


def _along(random: Random, least: float, most: float) -> Iterator[float]:
    x = random.uniform(0, most) - REACH
    while x < REACH:
        yield x
        x += random.uniform(least, most)


def _side(random: Random, side: int) -> Iterator[Solid]:
    between = random.uniform
    kerb, walk = between(4, 7), between(3, 5)
    yield _standing(SIDEWALK, 0, side * (kerb + REACH), 2 * REACH, 2 * REACH, 0.15)
    for x in _along(random, 9, 14):
        y = side * (kerb + walk + 4 + between(0, 2))
        yield _standing(BUILDING, x, y, between(8, 12), 8, between(5, 14))
    for x in _along(random, 5.5, 14):
        y, length = side * (kerb - between(1.1, 1.5)), between(3.8, 4.8)
        yield Solid(CAR, (x, y, 0.6), (length / 2, 0.9, 0.35))
        yield Solid(CAR, (x - 0.2, y, 1.2), (length / 4, 0.8, between(0.25, 0.4)))
    for x in _along(random, 7, 18):
        y, radius, height = side * (kerb + between(1, 2)), between(1.2, 2.2), between(3.5, 5)
        yield _standing(TREE, x, y, 0.4, 0.4, height)
        yield Solid(TREE, (x, y, height), (radius, radius, 0.8 * radius), round=True)
    for x in _along(random, 8, 16):
        yield _standing(POLE, x, side * (kerb + 0.4), 0.18, 0.18, between(4, 7))
    for x in _along(random, 3, 12):
        y, height = side * (kerb + between(0.8, walk - 0.5)), between(0.8, 0.95)
        yield Solid(PERSON, (x, y, 0.15 + height), (0.3, 0.3, height), round=True)


def _distances(solid: Solid, rays: Tensor) -> Tensor:
    """How far each ray [3, rays] travels to the solid: infinitely far if it misses."""
    half_size = torch.tensor(solid.half_size)[:, None]
    # In these units, the solid is the unit ball or the cube around it.
    start = (torch.tensor([0, 0, SENSOR_HEIGHT]) - torch.tensor(solid.centre))[:, None] / half_size
    rays = rays / half_size
    if solid.round:
        speed, approach = rays.square().sum(0), -(rays * start).sum(0)
        margin = approach.square() - speed * (start.square().sum() - 1)
        entry, hit = (approach - margin.clamp(min=0).sqrt()) / speed, margin > 0
    else:
        middle, half = -start / rays, 1 / rays.abs()
        entry = (middle - half).amax(0)
        hit = entry < (middle + half).amin(0)
    return torch.where(hit & (entry > 0), entry, math.inf)


def scan_street(seed: int, beams: int = 40, turns: int = 512) -> Cloud:
    """A random street. The features are height and a noisy reflectance."""
    random, noise = Random(seed), torch.Generator().manual_seed(seed)
    road = Solid(ROAD, (0, 0, -1), (REACH, REACH, 1))
    solids = [road, *_side(random, -1), *_side(random, 1)]
    up, around = torch.meshgrid(
        torch.linspace(-0.35, 0.25, beams),
        (torch.arange(turns) + 0.5) * (2 * math.pi / turns),
        indexing="ij",
    )
    rays = torch.stack([up.cos() * around.cos(), up.cos() * around.sin(), up.sin()]).flatten(1)
    distance, struck = torch.stack([_distances(solid, rays) for solid in solids]).min(0)
    labels = torch.tensor([solid.label for solid in solids])[struck]
    reflectance = torch.rand(len(solids), generator=noise)[struck]
    jitter = torch.randn(2, len(distance), generator=noise)
    leafy = torch.tensor([solid.label == TREE and solid.round for solid in solids])[struck]
    distance = distance + jitter[0] * torch.where(leafy, 0.25, 0.015)
    positions = (rays * distance).T + torch.tensor([0, 0, SENSOR_HEIGHT])
    features = torch.stack([positions[:, 2], reflectance + 0.1 * jitter[1]], dim=1)
    seen = distance < REACH
    return Cloud(positions[seen], features[seen], labels[seen])


def street_task(voxel_size: float | None) -> Task:
    seeds = Random(0)
    return Task(
        "a new simulated street in each step; testing on another",
        CLASSES,
        voxel_size or 0.2,
        lambda: scan_street(seeds.randrange(1, 2**31)),
        [scan_street(0)],
    )
