"""How compiled loops read a table: one tap of a band of rows at a time."""

from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros

from voxtile.runtime.cpu_launch import Ints, Longs, helper


@helper
def list_pairs(
    entries: Ints, height: int, sources: Longs, source_step: int, targets: Longs, target_step: int
) -> int:
    """How many entries are occupied. Their rows and their places are listed, times the steps."""
    count = 0
    for top in range(0, height, 64):
        occupied = 0  # bits, since a branch on each entry would often be mispredicted
        for bit in range(min(64, height - top)):
            occupied |= int64(entries[top + bit] >= 0) << bit
        while occupied:
            row = top + trailing_zeros(occupied)
            sources[count], targets[count] = entries[row] * source_step, row * target_step
            count, occupied = count + 1, occupied & (occupied - 1)
    return count
