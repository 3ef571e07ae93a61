"""What kernels need to know about a set of sites, kept on the device so that no launch needs it."""

import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import MAX_AXES, Grid

# The int64 fields: the row count, what inspection found, a scan's ticket, then the grid.
COUNT, FIRST_OUTSIDE, DUPLICATES, UNGROUPED, TICKET, GRID = map(tl.constexpr, range(6))
FIELDS = GRID.value + 1 + MAX_AXES
SWEEP = 2048


@Kernel
def write_header(
    header: tl.tensor,
    count: tl.int32,
    batch_size: tl.int32,
    first: tl.int32,
    second: tl.int32,
    third: tl.int32,
    fourth: tl.int32,
    lookup: tl.tensor,
    size: tl.int64,
    empty: tl.int32,
    SWEEP: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * SWEEP + tl.arange(0, SWEEP)
    tl.store(lookup + place, empty, place < size)
    if tl.program_id(0) == 0:
        fields = count, count, 0, 0, -1, batch_size, first, second, third, fourth
        for field in tl.static_range(len(fields)):
            tl.store(header + field, fields[field])


_WRITE = write_header.bind(SWEEP=SWEEP)


def fields_of(count: int, grid: Grid) -> list[int]:
    """A new header, as the kernel writes it."""
    return [count, count, 0, 0, -1, *grid, *[1] * (1 + MAX_AXES - len(grid))]


def new_header(count: int, grid: Grid, lookup: Tensor, size: int = 0, empty: int = 0) -> Tensor:
    """The same launch fills the first `size` elements of the int64 `lookup` with `empty`."""
    header, unused = lookup.new_empty(FIELDS), (1,) * (1 + MAX_AXES - len(grid))
    programs = max(ceil_div(size, SWEEP), 1)
    _WRITE.launch(programs, (header, count, *grid, *unused, lookup, size, empty))
    return header
