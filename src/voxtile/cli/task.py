"""What the demo learns from."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Cloud(NamedTuple):
    positions: Tensor  # float32 [points, 3], near the origin, with z up
    features: Tensor
    labels: Tensor


class Task(NamedTuple):
    description: str
    classes: list[str]
    voxel_size: float
    sample: Callable[[], Cloud]  # one training cloud on each call
    held_out: list[Cloud]
