"""Tile choices: pure functions of the chip, the dtype and the channels.

They come from sweeps such as `benchmarks/tune.py` on Hopper.
Other chips get them cut to their shared memory.
"""

from functools import cache
from typing import NamedTuple

from voxtile.runtime.device import Chip
from voxtile.runtime.indexing import LEAST_SIDE, ceil_div, power_of_two, tile_side
from voxtile.sparse.geometry import MAX_SITES
from voxtile.sparse.rulebook.tiled import TILE_ROWS

# In half-precision multiplications, counted as if every tap were occupied. Packing a row into tiles
# takes about as long as the first, and the host needs about as long as the second to start a sort.
PACKING_WORK, SORTING_WORK = 2**18, 2**35
LEAST_SKIPPING_TAPS = 16  # from here on, tiles that skip idle taps repay packing at any width
# Rows, columns, and the most programs for each multiprocessor at which they beat the next entry.
SMALL_PROGRAMS: dict[tuple[int, str], tuple[tuple[int, int, float], ...]] = {
    (2, "ieee"): ((64, 32, 1), (64, 64, 1.5), (64, 128, 1.75), (128, 128, 2)),
    (4, "split"): ((64, 32, 2), (64, 64, 3.5)),
}
FIXED_HEADROOM = 1.5  # the tiles of a captured graph for each that a usual scan fills
MOST_DIAGONAL = 128  # the side of the squares whose diagonals are a depthwise weight gradient
# By element size: the channels up to which groups merge, and those of the widest result.
MERGING = {2: (16, 64), 4: (8, 16)}
MERGED_REGISTERS = 168  # or the loop that keeps groups apart would cost a third of the occupancy
INDEX_MEMORY = 6144  # bytes of shared memory left for row indices and barriers


class GatherConfig(NamedTuple):
    rows: int
    columns: int
    depth: int  # input channels of one tap in a step
    warps: int
    stages: int


class PairConfig(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    workers: int  # as many as there are taps: each writes its tap's result, with no partial sums
    warps: int
    stages: int
    precision: str


def _fits(chip: Chip, step_bytes: int, stages: int) -> bool:
    # A gather's indices take half of the stages, so there are only half as many buffers.
    return step_bytes * (stages // 2 + 1) + INDEX_MEMORY <= chip.shared_memory


@cache
def gather_config(chip: Chip, size: int, precision: str, inputs: int, outputs: int) -> GatherConfig:
    """For elements of `size` bytes."""
    hopper = chip.is_hopper
    if hopper and precision == "split" and inputs >= 32:  # 64 rows leave registers for 128 columns
        return GatherConfig(64, tile_side(outputs, 128), 32, 4, 5)
    weight_parts = 2 if precision == "split" else 1
    columns = tile_side(outputs, 128 // weight_parts)
    if hopper and size == 2 and outputs % 256 == 0:
        columns = 256
    depth = min(power_of_two(inputs), 128 // size)
    stages = 2 if chip.is_amd else 5
    if depth == 64 and 0 < inputs % 64 <= 32:  # half steps waste less, but need a deeper pipeline
        depth, stages = 32, (9 if outputs <= 128 else 7) if hopper else stages
    while depth > LEAST_SIDE and not _fits(
        chip, depth * size * (TILE_ROWS + columns * weight_parts), stages
    ):
        depth //= 2
    if size == 4 and not _fits(chip, TILE_ROWS * columns * size, 1):  # the finished tile
        columns = 64
    warps = 8 if columns >= (256 if hopper else 128) else 4
    return GatherConfig(TILE_ROWS, columns, depth, warps, stages)


def gather_configs(
    chip: Chip, size: int, precision: str, inputs: int, outputs: int, is_fixed: bool
) -> list[tuple[int, GatherConfig]]:
    """The most tiles that each configuration suits, in ascending order.

    The deep levels of a network have too few tiles to fill the chip, so smaller programs finish
    sooner. Each costs a compile, which outside a graph only wide float32 layers repay: the others
    wait for the host.
    """
    usual = gather_config(chip, size, precision, inputs, outputs)
    smaller = SMALL_PROGRAMS.get((size, precision), ()) if chip.is_hopper and inputs >= 32 else ()
    if not is_fixed:
        smaller = smaller[:1] if size == 4 and outputs > 64 else ()
    depth = 128 if size == 2 and inputs % 128 == 0 else usual.depth
    stages = usual.stages if depth == usual.depth else 5
    choices = []
    for rows, columns, waves in smaller:
        config = GatherConfig(rows, columns, depth, 4, stages)
        if columns <= usual.columns and config != usual:
            programs = TILE_ROWS // rows * ceil_div(outputs, columns)
            most_tiles = waves * chip.multiprocessors / programs
            choices.append((int(most_tiles * (FIXED_HEADROOM if is_fixed else 1)), config))
    return [*choices, (MAX_SITES, usual)]


@cache
def merged_groups(size: int, groups: int, outputs: int, inputs: int) -> tuple[int, int, int, int]:
    """How many groups share a product, then the groups, outputs and inputs that this gives.

    Multiplying zeros costs less than gathering narrow rows.
    """
    width, (narrow, widest) = max(outputs, inputs), MERGING[size]
    most = widest // width if width <= narrow else 1
    merged = max(count for count in range(1, most + 1) if groups % count == 0)
    return merged, groups // merged, outputs * merged, inputs * merged


def packed_taps(depth: int, size: int, taps: int) -> int:
    """The taps in a step. Narrow inputs need several, and take more if all `taps` are followed."""
    most = (64 if size == 2 else LEAST_SIDE) // depth
    return max(ceil_div(LEAST_SIDE, depth), min(most, power_of_two(taps) // 4))


def row_work(size: int, multiplications: int) -> int:
    return multiplications * (1 if size == 2 else 4)


@cache
def pair_config(
    chip: Chip, size: int, precision: str, inputs: int, outputs: int, taps: int, groups: int
) -> PairConfig:
    """For elements of `size` bytes, and the channels of one group."""
    most = 128 if chip.shared_memory >= (96 if size == 2 else 200) * 1024 else 64
    wide, deep = tile_side(outputs, most), tile_side(inputs, most)
    blocks = groups * ceil_div(outputs, wide) * ceil_div(inputs, deep)
    # Pairs in a step, warps, stages, and programs for each multiprocessor.
    if wide * deep <= 32 * 32:
        pairs, warps, stages, waves = 128 // size, 1, 3, 8
    elif wide * deep < 128 * 128:
        pairs, warps, stages, waves = (64, 4, 5, 3) if size == 2 else (32, 4, 3, 4)
    elif size == 2:
        pairs, warps, stages, waves = 128, 4, 5, 1 if blocks == 1 else 3
    else:
        pairs, warps, stages, waves = 64, 8, 3, 3
    stages = 2 if chip.is_amd else stages
    while pairs > LEAST_SIDE and not _fits(chip, pairs * size * (wide + deep), stages + size - 2):
        pairs //= 2
    workers = max(chip.multiprocessors * waves // blocks, 2 * taps)
    if taps * blocks >= 8 * chip.multiprocessors:  # enough programs to even out the taps' work
        workers = taps
    if precision == "split":  # Hopper reads bfloat16 transposed, but not TF32: 1.3x on large tiles
        precision = "bf16x6" if wide >= 64 and warps >= 4 else "tf32x3"
    return PairConfig(pairs, wide, deep, workers, warps, stages, precision)
