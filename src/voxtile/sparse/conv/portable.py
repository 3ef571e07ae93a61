"""The two products of sparse convolution in PyTorch, one tap at a time."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import Epilogue
from voxtile.sparse.conv.operands import WeightView
from voxtile.sparse.rulebook.sites import Table

CPU_CHUNK = 2**19  # elements of a chunk of rows, which then stays in cache between its three passes
DEVICE_CHUNK = 2**26
ONEDNN_LEAST_WORK = 2**21  # multiplications that repay its 10 microseconds a call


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


def _linear(rows: Tensor, picks: Tensor, matrices: Tensor) -> Tensor:
    """Each group of rows[picks] times the transpose of its matrix."""
    if matrices.shape[0] > 1:
        picked = _by_group(rows.index_select(0, picks), len(matrices))
        return torch.bmm(picked, matrices.mT).transpose(0, 1).flatten(1)
    count, matrix = len(picks), matrices[0]
    large = count >= 32 and count * matrix.numel() >= ONEDNN_LEAST_WORK
    suits = rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if not (large and suits):
        return F.linear(rows.index_select(0, picks), matrix)
    # On AMD's processors oneDNN is twice as fast as the BLAS. It compiles code for each row count,
    # so it gets only four counts in each doubling.
    missing = -count % (1 << count.bit_length() - 3)
    picked = rows.index_select(0, F.pad(picks, (0, missing)) if missing else picks)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(picked, matrix, None, "none", [], "")
    return product[:count]


def gather_multiply(
    rows: Tensor, table: Table, mirror: bool, weight: Tensor, view: WeightView, epilogue: Epilogue
) -> Tensor:
    """Row r of the result sums weight[g, :, t] @ rows[table[r, t]] over taps t, in each group g."""
    dtype, rows, outputs = rows.dtype, _widened(rows), view.outputs
    matrices = view.of(weight).unbind(2)[:: -1 if mirror else 1]
    size = _chunk_rows(rows, outputs)
    with torch.autocast(rows.device.type, enabled=False):
        if table.identity_tap is None:
            out = rows.new_zeros(len(table.neighbours), outputs)
        else:
            out = rows.new_empty(len(rows), outputs)
            matrix = _widened(matrices[table.identity_tap])
            own, _ = table.pairs_by_tap[table.identity_tap]
            for sources, place in zip(own.split(size), out.split(size), strict=True):
                place.copy_(_linear(rows, sources, matrix))
        for tap, pairs in enumerate(table.pairs_by_tap):
            if tap != table.identity_tap:
                matrix = _widened(matrices[tap])
                for sources, targets in _chunks(pairs, size):
                    # No target repeats within a tap, so the sum's order is fixed on any device.
                    out.index_add_(0, targets, _linear(rows, sources, matrix))
    return epilogue.apply(out).to(dtype)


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
    size, taps = _chunk_rows(rows, grad.shape[1]), len(table.pairs_by_tap)
    sums = rows.new_zeros(taps, groups, grad.shape[1] // groups, rows.shape[1] // groups)
    for tap, (total, pairs) in enumerate(zip(sums, table.pairs_by_tap, strict=True)):
        if tap == table.identity_tap:
            _add_outer_products(total, grad, rows)
        else:
            for of_rows, of_grad in _chunks(pairs if rows_are_sources else pairs[::-1], size):
                picked = grad.index_select(0, of_grad), rows.index_select(0, of_rows)
                _add_outer_products(total, *picked)
    return sums.flatten(1, 2).transpose(0, 1).to(dtype).contiguous().view(view.stored)
