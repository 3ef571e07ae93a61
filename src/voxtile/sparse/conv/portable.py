"""The two products of sparse convolution in PyTorch: tap by tap, or on whole windows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import Epilogue
from voxtile.sparse.conv.operands import WeightView
from voxtile.sparse.rulebook.sites import Table

CPU_CHUNK = 2**19  # elements of a chunk of rows, which then stays in cache between its three passes
CPU_WINDOWS = 2**20
# A band's products for each thread, and the rows that repay reading each tap's weights. Rows that
# lie a power of two apart would share a cache set.
CPU_BAND, LEAST_BAND = 4_000_000, 1953
COPYING_ROWS = 4096  # that repay a copy of the weights in the order that the BLAS reads fastest
DEVICE_CHUNK = 2**26
MOST_DEPTH = 1024  # of a sum whose terms a library may add one by one, and keep float32 accuracy


def _widened(values: Tensor) -> Tensor:
    return values.to(widened(values.dtype)).contiguous()


def _chunk_rows(rows: Tensor, outputs: int) -> int:
    elements = CPU_CHUNK if rows.is_cpu else DEVICE_CHUNK
    return max(elements >> (max(rows.shape[1], outputs) - 1).bit_length(), 1024)


def _chunks(pairs: tuple[Tensor, Tensor], size: int) -> Iterable[tuple[Tensor, Tensor]]:
    sources, targets = pairs
    if len(sources) <= size:
        return [pairs]
    return zip(sources.split(size), targets.split(size), strict=True)


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """[groups, rows, channels of one group]."""
    return rows.reshape(len(rows), groups, rows.shape[1] // groups).transpose(0, 1)


def _windows_repay(table: Table, inputs: int, outputs: int) -> bool:
    """Whether multiplying empty taps too costs less than listing and adding up the occupied ones.

    The costs are nanoseconds on one core of an AMD EPYC.
    """
    (targets, taps), product = table.neighbours.shape, inputs * outputs / 40
    slowdown = 1 if taps * inputs <= MOST_DEPTH else 2
    whole = targets * taps * (inputs / 3 + slowdown * product)
    listing = taps * (10_000 + 2 * targets)
    return whole < listing + table.pair_count * (10 + (inputs + outputs) / 10 + product)


def _windows(rows: Tensor, table: Table) -> Iterator[tuple[slice, Tensor]]:
    """Bands of target rows, each with its taps' source rows side by side. Empty taps are zero."""
    (targets, taps), channels = table.neighbours.shape, rows.shape[1]
    size = max((CPU_WINDOWS if rows.is_cpu else DEVICE_CHUNK) // (taps * channels), 64)
    padded, room = F.pad(rows, (0, 0, 1, 0)), rows.new_empty(min(size, targets) * taps, channels)
    for top in range(0, targets, size):
        picks = table.windows[top : top + size].view(-1)
        picked = torch.index_select(padded, 0, picks, out=room[: len(picks)])
        yield slice(top, top + size), picked.view(-1, taps * channels)


def _multiply_groups(rows: Tensor, matrices: Tensor, *, out: Tensor) -> None:
    _by_group(out, len(matrices)).copy_(torch.bmm(_by_group(rows, len(matrices)), matrices))


def _multiply_taps(
    rows: Tensor, table: Table, matrices: Sequence[Tensor], outputs: int
) -> Iterator[Tensor]:
    """A band's products stay in cache until they are added up."""
    per_row = max(table.pair_count // max(len(table.neighbours), 1), 1) * outputs
    elements = CPU_BAND * min(torch.get_num_threads(), 2) if rows.is_cpu else DEVICE_CHUNK
    size = max(elements >> (per_row - 1).bit_length(), LEAST_BAND)
    bands = table.bands(size)
    products = rows.new_empty(max(len(band.by_target) for band in bands), outputs)
    multiply = _multiply_groups if matrices[0].ndim == 3 else torch.mm
    for number, band in enumerate(bands):
        places = products[: len(band.by_target)].split_with_sizes(band.counts)
        for tap, (sources, out) in enumerate(zip(band.sources, places, strict=True)):
            if tap == table.identity_tap:
                multiply(rows[number * size : (number + 1) * size], matrices[tap], out=out)
            elif band.counts[tap]:
                multiply(rows.index_select(0, sources), matrices[tap], out=out)
        yield band.sums(products)


def gather_multiply(
    rows: Tensor, table: Table, mirror: bool, weight: Tensor, view: WeightView, epilogue: Epilogue
) -> Tensor:
    """Row r of the result sums weight[g, :, t] @ rows[table[r, t]] over taps t, in each group g."""
    out = rows.new_empty(len(table.neighbours), view.outputs)
    rows, weight = _widened(rows), view.of(_widened(weight))
    with torch.autocast(rows.device.type, enabled=False):
        if view.groups == 1 and _windows_repay(table, rows.shape[1], view.outputs):
            matrix = (weight[0].flip(1) if mirror else weight[0]).flatten(1).T
            sums: Iterator[Tensor] = (windows @ matrix for _, windows in _windows(rows, table))
        else:
            by_tap = weight.permute(2, 0, 3, 1).squeeze(1)
            if len(out) > COPYING_ROWS:
                by_tap = by_tap.contiguous()
            sums = _multiply_taps(
                rows, table, by_tap.unbind()[:: -1 if mirror else 1], view.outputs
            )
        return epilogue.fill(out, sums)


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Their sum over the rows."""
    size = MOST_DEPTH if left.is_cpu else DEVICE_CHUNK
    pieces = zip(left.split(size), right.split(size), strict=True)
    total: Tensor = reduce(Tensor.add_, (a.T @ b for a, b in pieces))
    return total


def _add_outer_products(total: Tensor, grad: Tensor, rows: Tensor) -> None:
    groups, outputs, inputs = total.shape
    if groups == 1:
        total += _outer_products(grad, rows)
    elif outputs == inputs == 1:
        total[:, 0, 0] += (grad * rows).sum(0)
    else:
        total.baddbmm_(_by_group(grad, groups).mT, _by_group(rows, groups))


def _sum_windows(of_targets: Tensor, of_sources: Tensor, table: Table) -> Tensor:
    """[the targets' channels, taps, the sources' channels]."""
    taps, channels = table.neighbours.shape[1], of_sources.shape[1]
    sums = of_targets.new_zeros(of_targets.shape[1], taps * channels)
    for band, windows in _windows(of_sources, table):
        sums += _outer_products(of_targets[band], windows)
    return sums.view(-1, taps, channels)


def _sum_taps(
    grad: Tensor, rows: Tensor, table: Table, rows_are_sources: bool, groups: int
) -> Tensor:
    size, taps = _chunk_rows(rows, grad.shape[1]), len(table.pairs_by_tap)
    sums = rows.new_zeros(taps, groups, grad.shape[1] // groups, rows.shape[1] // groups)
    for tap, (total, pairs) in enumerate(zip(sums, table.pairs_by_tap, strict=True)):
        if tap == table.identity_tap:
            _add_outer_products(total, grad, rows)
        else:
            for of_rows, of_grad in _chunks(pairs if rows_are_sources else pairs[::-1], size):
                picked = grad.index_select(0, of_grad), rows.index_select(0, of_rows)
                _add_outer_products(total, *picked)
    return sums.flatten(1, 2).transpose(0, 1)


def weight_gradient(
    grad: Tensor,
    rows: Tensor,
    table: Table,
    rows_are_sources: bool,
    view: WeightView,
    dtype: torch.dtype,
) -> Tensor:
    """For each tap, the sum over its pairs of outer(grad, rows), in the weight's layout."""
    grad, rows = _widened(grad), _widened(rows)
    suits = view.groups == 1 and _windows_repay(table, rows.shape[1], grad.shape[1])
    # An infinity times an empty tap's zeros would be NaN.
    suits = suits and bool((grad if rows_are_sources else rows).sum().isfinite())
    with torch.autocast(rows.device.type, enabled=False):
        if not suits:
            sums = _sum_taps(grad, rows, table, rows_are_sources, view.groups)
        elif rows_are_sources:
            sums = _sum_windows(grad, rows, table)
        else:
            sums = _sum_windows(rows, grad, table).transpose(0, 2)
    return sums.to(dtype).contiguous().view(view.stored)
