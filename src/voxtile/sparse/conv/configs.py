from functools import cache
from typing import NamedTuple

import torch

from voxtile.runtime.device import Chip, tf32_allowed
from voxtile.runtime.launch import ceil_div, power_of_two


class GatherConfig(NamedTuple):
    rows: int
    columns: int
    tail: int
    depth: int
    pack: int
    unroll: int
    warps: int
    stages: int


class PairConfig(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    workers: int
    warps: int
    stages: int
    precision: str = ""


def precision(chip: Chip, dtype: torch.dtype) -> str:
    if dtype != torch.float32 or chip.is_amd:
        return "ieee"
    return "tf32" if tf32_allowed() else "split"


def gather_config(chip, dtype, precision, inputs, outputs, taps):
    depth = min(power_of_two(inputs), 32)
    return GatherConfig(128, min(max(power_of_two(outputs), 16), 64), 0, depth, 32 // depth, 1, 4, 5)


def pair_config(chip, dtype, precision, inputs, outputs, taps):
    return PairConfig(64, min(max(power_of_two(outputs), 16), 64), min(max(power_of_two(inputs), 16), 64), taps + 264, 4, 5)
