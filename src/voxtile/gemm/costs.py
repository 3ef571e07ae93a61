"""Estimates of GPU time in microseconds, which choose among routes without timing anything.

The constants are least-squares fits to the times of every route on 300 random shapes on an H100.
Four in five estimates are within 25%. `benchmarks/routes.py` shows them beside measurements.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from voxtile.gemm.configs import ChainConfig, Skew
from voxtile.gemm.matrices import Layout, coarse
from voxtile.gemm.routes import Library, Problem, Route, Sizes, Tiled, candidates
from voxtile.gemm.tile_padding import TilePadding
from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import ceil_div, round_up

LAUNCH = 2.3
BYTE_RATE = 2.7e6
CACHE_BYTES = 30e6
# An estimate must beat PyTorch's by this much to be believed.
MARGINS = {Library: 1.24, Tiled: 1.33}
FLOAT32_MARGIN = 1.18
LEAST_GAIN = 2.5  # beyond that. The shortest products are the hardest to estimate.


class _Speed(NamedTuple):
    launch: float
    flop_rate: float
    byte_rate: float
    latency: float  # of the first 1024 steps along K. It splits longer sums.


_ALIGNED = _Speed(3.2, 717e6, 2.41e6, 0.8)
_EVEN = _Speed(3.4, 185e6, 1.59e6, 5.3)
_ODD = _Speed(3.9, 114e6, 1.31e6, 7.4)
_FLOAT32 = _Speed(4.3, 45e6, 2.21e6, 9.1)


def _copy(problem: Problem, elements: int, turned: bool = False) -> float:
    moved = 2 * problem.samples * elements * problem.itemsize
    return 2.6 + moved / 2.9e6 * (1.2 if turned else 1)


def _bytes(problem: Problem, sizes: Sizes) -> int:
    m, n, k = sizes
    result_size = 4 if problem.itemsize == 1 else problem.itemsize
    return problem.samples * ((m + n) * k * problem.itemsize + m * n * result_size)


def _library(problem: Problem, route: Library) -> float:
    m, n, k = sizes = problem.aligned_sizes() if route.on_copies else problem.sizes
    time = problem.later_passes * _copy(problem, m * n)
    if route.on_copies:
        rows, columns, depth = problem.sizes
        for wide, shape, own in (
            (problem.a.is_wide, (m, k), (rows, depth)),
            (problem.b.is_wide, (k, n), (depth, columns)),
            (True, (m, n), (rows, columns)),
        ):
            time += 0 if wide and shape == own else _copy(problem, math.prod(shape))
        speed = _ALIGNED
    elif problem.is_aligned:
        speed = _ALIGNED
    else:
        lines = m if problem.a.by_columns else k, k if problem.b.by_columns else n, n
        speed = _ODD if math.gcd(*lines) % 2 else _EVEN
        if min(sizes) <= 32:  # with little arithmetic, narrow loads keep up better
            speed = speed._replace(
                flop_rate=1.5 * speed.flop_rate, byte_rate=1.15 * speed.byte_rate
            )
    flops = 2 * problem.samples * math.prod(round_up(size, 32) for size in sizes)
    if problem.itemsize == 4:
        speed, flops = (speed, 2 * flops) if problem.precision == "tf32" else (_FLOAT32, flops)
    work = math.hypot(flops / speed.flop_rate, _bytes(problem, sizes) / speed.byte_rate)
    return time + speed.launch + work + speed.latency * min(k / 1024, 1)


def _tiled(problem: Problem, route: Tiled) -> float:
    (m, n, k), config, skew, vector = problem.sizes, route.config, route.skew, problem.vector
    time = LAUNCH
    for own, wanted, elements in (problem.a, route.a, m * k), (problem.b, route.b, k * n):
        if own != wanted:
            time += _copy(problem, elements, own.by_columns != wanted.by_columns)
    apart, across = route.rows_apart(vector), ceil_div(route.reach(n, vector), config.columns)
    programs = problem.samples * ceil_div(m, config.rows * apart) * apart * across

    # Thousands of elements that a tile loads in each step, and stores, one by one.
    narrow_a = not (route.a.is_wide or skew == Skew.a)
    loads = (narrow_a * config.rows + (not route.b.is_wide) * config.columns) * config.depth / 1024
    stores = config.rows * config.columns / 1024 * (n % vector > 0)
    if skew == Skew.out:
        stores *= min(2 / across, 1)
    once, each_step = config.once + 0.016 * stores, config.each_step + 0.051 * loads
    if skew == Skew.a:
        once += 0.1 * config.rows / 64
        each_step += 0.024 * config.rows * config.depth * problem.itemsize / 8192

    steps, moved = ceil_div(k, config.depth), _bytes(problem, problem.sizes)
    busy = ceil_div(programs, problem.chip.multiprocessors) * (once + steps * each_step)
    waiting = steps * ((0.8 if problem.itemsize == 4 else 0.07) + 0.116 * loads)
    waiting *= 2 if moved > CACHE_BYTES else 1
    return time + math.hypot(busy, waiting, moved / BYTE_RATE)


def estimate(problem: Problem, route: Route) -> float:
    return _library(problem, route) if isinstance(route, Library) else _tiled(problem, route)


@lru_cache(maxsize=4096)
def _best(problem: Problem) -> Route:
    if (
        problem.is_aligned
        and problem.itemsize == 2
        and not (problem.later_passes or problem.sparse)
    ):
        return Library()

    def doubted(route: Route) -> float:
        margin = FLOAT32_MARGIN if problem.precision == "split" else MARGINS[type(route)]
        time = estimate(problem, route)
        return time if route == Library() or problem.later_passes else time * margin + LEAST_GAIN

    return min(candidates(problem), key=doubted)


def choose(problem: Problem) -> Route:
    """Similar sizes share one answer, which keeps a stream of new shapes cheap."""
    m, n, k = (coarse(size) + size % 16 for size in problem.sizes)
    return _best(problem._replace(sizes=(m, n, k)))


def fusion_pays(
    chip: Chip,
    itemsize: int,
    precision: str,
    samples: int,
    padding: TilePadding,
    config: ChainConfig,
) -> bool:
    """Whether a chain's one kernel beats two products of aligned operands."""
    (m, n, k, o), (_, _, depth, width) = padding.sizes, padding.tiles
    apart = 0.0
    for sizes in (m, n, k), (m, o, n):
        problem = Problem(
            chip, itemsize, precision, samples, sizes, Layout.wide_rows, Layout.wide_rows
        )
        apart += estimate(problem, choose(problem))
    flop_rate = 600e6 if itemsize == 2 else 150e6 if precision == "tf32" else 55e6
    step = 2 * config.rows * config.middle * (depth + width) * chip.multiprocessors / flop_rate
    waves = ceil_div(samples * padding.grid[0], chip.multiprocessors)
    busy = ceil_div(n, config.middle) * max(waves * step, step + 0.25)
    moved = samples * (m + n) * (k + o) * itemsize
    return LAUNCH + max(busy, moved / BYTE_RATE) < apart
