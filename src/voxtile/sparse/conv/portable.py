"""The two products of sparse convolution in PyTorch, one tap at a time."""

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.sparse.rulebook.sites import Table


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32)).contiguous()


def gather_multiply(
    rows: Tensor, table: Table, mirror: bool, weight: Tensor, epilogue: Epilogue
) -> Tensor:
    """Row r of the result sums weight[:, t] @ rows[table[r, t]] over taps t, then the epilogue."""
    dtype, rows = rows.dtype, _widened(rows)
    matrices = _widened(weight).permute(1, 2, 0).unbind()
    if mirror:
        matrices = matrices[::-1]
    with torch.autocast(rows.device.type, enabled=False):
        if table.identity_tap is None:
            out = rows.new_zeros(len(table.neighbours), len(weight))
        else:
            out = rows @ matrices[table.identity_tap]
        for tap, (sources, targets) in enumerate(table.pairs_by_tap):
            if tap != table.identity_tap:
                # No target repeats within a tap, so the order of the sum is fixed on any device.
                out.index_add_(0, targets, rows.index_select(0, sources) @ matrices[tap])
    return epilogue.apply(out).to(dtype)


def weight_gradient(
    grad: Tensor, rows: Tensor, table: Table, rows_are_sources: bool, dtype: torch.dtype
) -> Tensor:
    """For each tap, the sum over its pairs of outer(grad, rows): [outputs, taps, inputs]."""
    grad, rows = _widened(grad), _widened(rows)
    products = []
    with torch.autocast(rows.device.type, enabled=False):
        for tap, pair in enumerate(table.pairs_by_tap):
            if tap == table.identity_tap:
                products.append(grad.T @ rows)
            else:
                of_rows, of_grad = pair if rows_are_sources else pair[::-1]
                products.append(grad.index_select(0, of_grad).T @ rows.index_select(0, of_rows))
    return torch.stack(products, dim=1).to(dtype)
