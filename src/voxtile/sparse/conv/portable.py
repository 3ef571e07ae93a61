"""The two products of sparse convolution in PyTorch, on runs of rows that stay in cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import Epilogue
from voxtile.runtime.indexing import power_of_two, round_up
from voxtile.sparse.conv.operands import WeightView
from voxtile.sparse.rulebook.runs import Run
from voxtile.sparse.rulebook.sites import Table

CPU_ELEMENTS, DEVICE_ELEMENTS = 2**20, 2**26  # of a run's gathered rows
LEAST_TAP_PAIRS = 256  # on average, in a run. Fewer would not repay reading a wide weight
ONEDNN_LEAST_WORK = 2**21  # multiplications that repay its 10 microseconds a call
ONEDNN_LEAST_MATRIX = 2**11  # elements. With fewer, it gains less than copying its result takes


def _widened(values: Tensor) -> Tensor:
    return values.to(widened(values.dtype)).contiguous()


def _runs(table: Table, rows: Tensor, other_channels: int) -> tuple[list[Run], int]:
    """Also gives the pairs of the longest."""
    elements = CPU_ELEMENTS if rows.is_cpu else DEVICE_ELEMENTS
    pairs = elements // power_of_two(max(rows.shape[1], other_channels))
    runs = table.runs(max(pairs, LEAST_TAP_PAIRS * table.neighbours.shape[1]))
    return runs, max((len(run.sources) for run in runs), default=0)


def _picked(rows: Tensor, picks: Tensor, room: Tensor) -> Tensor:
    """Fresh memory for each run would cost more in page faults than the copy does."""
    return torch.index_select(rows, 0, picks, out=room[: len(picks)])


def _by_group(rows: Tensor, groups: int) -> Tensor:
    """[groups, rows, channels of one group]."""
    return rows.view(len(rows), groups, rows.shape[1] // groups).transpose(0, 1)


class _Multiplier:
    """Multiplies a stretch of gathered rows by one tap's matrices."""

    def __init__(self, weight: Tensor, gathered: Tensor, mirror: bool) -> None:
        """`weight` is [groups, outputs, taps, inputs]."""
        self.groups, outputs, _, inputs = weight.shape
        by_tap = weight.to(gathered.dtype).permute(2, 0, 3, 1).squeeze(1).unbind()
        self._matrices, self._gathered = by_tap[:: -1 if mirror else 1], gathered
        self._packed: dict[int, Tensor] = {}
        suits = gathered.is_cpu and gathered.dtype == torch.float32 and self.groups == 1
        suits &= inputs * outputs >= ONEDNN_LEAST_MATRIX and torch.backends.mkldnn.is_available()
        self._onednn_rows = max(ONEDNN_LEAST_WORK // (inputs * outputs), 32) if suits else torch.inf

    def __call__(self, tap: int, start: int, out: Tensor) -> None:
        count, matrix, groups = len(out), self._matrices[tap], self.groups
        if count >= self._onednn_rows:
            # On AMD's processors oneDNN is twice as fast as the BLAS. It compiles code for each row
            # count, so it gets only eight counts in each doubling.
            rows = self._gathered[start : start + round_up(count, 1 << count.bit_length() - 4)]
            if tap not in self._packed:
                self._packed[tap] = matrix.T.contiguous()
            product = torch.ops.mkldnn._linear_pointwise
            out.copy_(product(rows, self._packed[tap], None, "none", [], "")[:count])
        elif groups == 1:
            torch.mm(self._gathered[start : start + count], matrix, out=out)
        else:
            rows = _by_group(self._gathered[start : start + count], groups)
            _by_group(out, groups).copy_(torch.bmm(rows, matrix))


def gather_multiply(
    rows: Tensor, table: Table, mirror: bool, weight: Tensor, view: WeightView, epilogue: Epilogue
) -> Tensor:
    """Row r of the result sums weight[g, :, t] @ rows[table[r, t]] over taps t, in each group g."""
    out, rows = rows.new_empty(len(table.neighbours), view.outputs), _widened(rows)
    runs, most = _runs(table, rows, view.outputs)
    gathered = rows.new_zeros(most + most // 8, rows.shape[1])  # products may read past their rows
    products = rows.new_empty(1 + most, view.outputs)
    products[0] = 0
    multiply, residual = _Multiplier(view.of(weight), gathered, mirror), epilogue.residual
    with torch.autocast(rows.device.type, enabled=False):
        for run in runs:
            start = 0
            _picked(rows, run.sources, gathered)
            for tap, count in enumerate(run.counts):
                if count:
                    multiply(tap, start, products[1 + start : 1 + start + count])
                    start += count
            # This adds each row's taps in their order, on any device.
            sums = F.embedding_bag(run.places, products, mode="sum")
            own = epilogue if residual is None else epilogue._replace(residual=residual[run.rows])
            out[run.rows] = own.apply(sums)
    return out


def _add_outer_products(total: Tensor, grad: Tensor, rows: Tensor) -> None:
    groups, outputs, inputs = total.shape
    if groups == 1:
        total[0].addmm_(grad.T, rows)
    elif outputs == inputs == 1:
        total[:, 0, 0] += (grad * rows).sum(0)
    else:
        total.baddbmm_(_by_group(grad, groups).mT, _by_group(rows, groups))


def weight_gradient(
    grad: Tensor,
    rows: Tensor,
    table: Table,
    rows_are_sources: bool,
    view: WeightView,
    dtype: torch.dtype,
) -> Tensor:
    """For each tap, the sum over its pairs of outer(grad, rows), in the weight's layout."""
    grad, rows, groups = _widened(grad), _widened(rows), view.groups
    (runs, most), taps = _runs(table, rows, grad.shape[1]), table.neighbours.shape[1]
    sums = rows.new_zeros(taps, groups, grad.shape[1] // groups, rows.shape[1] // groups)
    order = -1 if rows_are_sources else 1
    sources, targets = (grad, rows)[::order]
    rooms = [each.new_empty(most, each.shape[1]) for each in (sources, targets)]
    for run in runs:
        picked = (
            _picked(sources, run.sources, rooms[0]).split(run.counts),
            _picked(targets[run.rows], run.targets, rooms[1]).split(run.counts),
        )
        for total, of_grad, of_rows in zip(sums, *picked[::order], strict=True):
            if len(of_rows):
                _add_outer_products(total, of_grad, of_rows)
    return sums.flatten(1, 2).transpose(0, 1).to(dtype).contiguous().view(view.stored)
