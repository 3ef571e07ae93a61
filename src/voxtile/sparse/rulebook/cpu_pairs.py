"""How compiled loops read a table: one tap of a band of rows at a time."""

from typing import Any

from numba import int64
from numba.cpython.unsafe.numbers import trailing_zeros

from voxtile.runtime.cpu_launch import Ints, Longs, after, helper
from voxtile.sparse.rulebook.sites import Table


def table_fields(table: Table) -> dict[str, Any]:
    """The fields of a job that describe its table."""
    by_tap, (rows, taps) = table.by_tap, table.neighbours.shape
    return {"table": by_tap, "table_step": by_tap.stride(0), "target_rows": rows, "taps": taps}


@helper
def tap_entries(job: Any, tap: int, top: int) -> Ints:
    """One tap's entries in the job's table, from target row `top` on."""
    return after(job.table, tap * job.table_step + top)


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
