"""What the two compiled products share.

A matrix of `depth` rows is kept as panels of LANES columns, one after the other. A task owns the
sums that it makes, and adds in an order that no number of threads changes.
"""

from voxtile.runtime.cpu_launch import Floats, Longs, helper
from voxtile.runtime.cpu_vectors import LANES, add_to, load, multiply_add, store, zeros

TILE = 6  # rows of sums, which fill 12 of AVX2's 16 registers
COLUMNS = 128  # of a task's block of channels
BAND = 4096  # target rows whose pairs are listed at once


@helper
def whole_lanes(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES


@helper
def column_block(task: int, columns: int) -> tuple[int, int, int]:
    """What remains of the task's number, then the start and width of the block that it names."""
    rest, number = divmod(task, (columns + COLUMNS - 1) // COLUMNS)
    return rest, number * COLUMNS, min(COLUMNS, columns - number * COLUMNS)


@helper
def in_panels(row: int, column: int, depth: int) -> int:
    return column // LANES * LANES * depth + row * LANES + column % LANES


@helper
def clear(floats: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(floats, at, zeros())


@helper
def copy_to_panels(
    panels: Floats, row: int, depth: int, floats: Floats, step: int, width: int
) -> None:
    for column in range(0, width, LANES):
        at = column * depth + row * LANES
        if step == 1 and column + LANES <= width:
            store(panels, at, load(floats, column))
        else:
            store(panels, at, zeros())
            for lane in range(min(LANES, width - column)):
                panels[at + lane] = floats[(column + lane) * step]


@helper
def add_tile(
    sums: Floats, targets: Longs, left: Floats, sources: Longs, step: int, panel: Floats, depth: int
) -> None:
    """TILE times, add a row of `left`, with elements `step` apart, times the panel to `sums`."""
    a0, a1, a2, a3, a4, a5 = sources[0], sources[1], sources[2], sources[3], sources[4], sources[5]
    s0 = s1 = s2 = s3 = s4 = s5 = zeros()
    for k in range(depth):
        right = load(panel, k * LANES)
        s0 = multiply_add(left[a0 + k * step], right, s0)
        s1 = multiply_add(left[a1 + k * step], right, s1)
        s2 = multiply_add(left[a2 + k * step], right, s2)
        s3 = multiply_add(left[a3 + k * step], right, s3)
        s4 = multiply_add(left[a4 + k * step], right, s4)
        s5 = multiply_add(left[a5 + k * step], right, s5)
    add_to(sums, targets[0], s0)
    add_to(sums, targets[1], s1)
    add_to(sums, targets[2], s2)
    add_to(sums, targets[3], s3)
    add_to(sums, targets[4], s4)
    add_to(sums, targets[5], s5)
