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
    depth = min(power_of_two(inputs), 128 // dtype.itemsize)
    columns = min(max(power_of_two(outputs), 16), 128)
    warps = 8 if columns == 128 and dtype.itemsize == 4 else 4
    return GatherConfig(128, columns, 0, depth, max(16 // depth, 1), 1, warps, 5)


def pair_config(chip, dtype, precision, inputs, outputs, taps):
    most = 256 // dtype.itemsize
    a, b = (min(max(power_of_two(c), 16), most) for c in (outputs, inputs))
    return PairConfig(128 // dtype.itemsize, a, b, max(taps, 528 // (ceil_div(outputs, a) * ceil_div(inputs, b))), 4, 5)
