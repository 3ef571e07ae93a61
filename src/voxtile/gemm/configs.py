"""The tiles that the product kernels may use: pure functions of the chip, dtype and widths.

They come from sweeps on an H100. Other chips get them cut to their shared memory.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import LEAST_SIDE, power_of_two


class Skew(IntEnum):
    """Which matrix's misaligned rows a tile follows. `product_kernel` explains how."""

    none = 0
    a = 1
    out = 2


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # Microseconds for which a tile occupies a multiprocessor: once, and in each step along K.
    once: float
    each_step: float
    narrow: bool = False  # whether it has the registers to load elements one by one


_BY_ITEMSIZE = {
    1: [Config(128, 128, 128, 4, 3, 1.17, 0.68), Config(64, 64, 128, 4, 4, 0.45, 0.30)],
    2: [
        Config(128, 256, 64, 8, 3, 2.38, 0.668),
        Config(128, 256, 32, 8, 4, 2.22, 0.385),
        Config(128, 128, 64, 4, 3, 1.05, 0.459),
        Config(64, 128, 64, 4, 4, 0.81, 0.328),
        Config(64, 128, 32, 4, 4, 0.45, 0.204, True),
        Config(64, 64, 64, 4, 4, 0.51, 0.222, True),
        Config(64, 32, 32, 4, 4, 0.22, 0.118, True),
        Config(64, 16, 128, 4, 3, 0.33, 0.305, True),
    ],
    4: [
        Config(128, 64, 32, 8, 3, 1.19, 1.184),
        Config(64, 64, 32, 4, 3, 0.50, 0.593, True),
        Config(64, 32, 32, 4, 3, 0.38, 0.361, True),
    ],
}


class ChainConfig(NamedTuple):
    rows: int
    middle: int  # columns of the intermediate in a step
    warps: int
    stages: int
    waves: int = 1  # programs for each multiprocessor, where a long sum is split among them


def kernel_precision(precision: str) -> str:
    """Hopper reads bfloat16 parts in either order, but TF32 parts in only one."""
    return "bf16x6" if precision == "split" else precision


def _stages(chip: Chip, wanted: int, step_bytes: int, other_bytes: int) -> int:
    """As many as fit. Fewer than two means that the tile does not."""
    return min(2 if chip.is_amd else wanted, (chip.shared_memory - other_bytes) // step_bytes)


@cache
def product_configs(chip: Chip, itemsize: int) -> list[Config]:
    fitting = []
    for config in _BY_ITEMSIZE[itemsize]:
        edge_bytes = (config.rows + config.columns) * itemsize
        stages = _stages(chip, config.stages, edge_bytes * config.depth, edge_bytes * 16)
        if stages >= 2:
            fitting.append(config._replace(stages=stages))
    return fitting


def _fitted(chip: Chip, config: ChainConfig, held: int, streamed: int) -> ChainConfig | None:
    """A program holds `held` bytes for each row, and streams bytes for each middle column."""
    stages = _stages(chip, config.stages, config.middle * streamed, config.rows * held)
    if stages >= 2:
        return config._replace(stages=stages)
    smaller = ChainConfig(64, 32, 4, 3, config.waves)
    return None if config == smaller else _fitted(chip, smaller, held, streamed)


def chain_widths(precision: str, k: int, o: int) -> tuple[int, int]:
    """The tiles that span K and O."""
    depth, width = (max(power_of_two(size), LEAST_SIDE) for size in (k, o))
    # Split operands take turns at one address, where ptxas 12.8 copes with only one tile shape.
    return (max(depth, width, 32),) * 2 if precision == "split" else (depth, width)


def chain_config(
    chip: Chip, itemsize: int, precision: str, depth: int, width: int, adds: bool
) -> ChainConfig | None:
    """For tiles that span K (`depth`) and O (`width`), or None if they cannot."""
    widest = max(depth, width)
    if widest > (128 if itemsize == 2 else 32) * (2 if chip.is_hopper else 1):
        return None
    if itemsize == 4:
        config = ChainConfig(64, widest if precision == "split" else 32, 4, 2)
    elif widest <= 32:
        config = ChainConfig(128, 32, 4, 4)
    elif widest == 256:
        config = ChainConfig(128, 64, 8, 2)
    elif widest == 128 and adds and chip.is_hopper:
        config = ChainConfig(128, 64, 4, 2)
    else:
        config = ChainConfig(64, 64, 4, 3)
    return _fitted(chip, config, depth * itemsize, (depth + width) * itemsize)


def gradient_config(
    chip: Chip, itemsize: int, depth: int, width: int, for_weights: bool
) -> ChainConfig | None:
    widest = max(depth, width)
    if itemsize != 2 or widest > 128:
        return None
    if for_weights:
        config = ChainConfig(128, 64, 8, 3) if widest == 128 else ChainConfig(64, 32, 4, 3, 4)
    else:
        config = ChainConfig(64, 64, 4, 2)
    return _fitted(chip, config, 2 * (depth + width), 2 * (depth + width))
