"""For each target row, the sum, mean or maximum of the source rows that a table names."""

from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import NO_EPILOGUE, Epilogue
from voxtile.runtime import device
from voxtile.runtime.cpu import suits_cpu_kernels
from voxtile.sparse.rulebook.sites import Table
from voxtile.sparse.segments import Reduction, ties


class Terms(NamedTuple):
    """One of three ways to weigh a source row in a sum. All are contiguous."""

    by_tap: Tensor | None = None  # [taps, C]
    by_pair: Tensor | None = None  # [targets, taps]
    # With these two, a value counts only where its target's element ties with its source's.
    of_targets: Tensor | None = None
    of_sources: Tensor | None = None


PLAIN = Terms()


def reduce_taps(
    rows: Tensor,
    table: Table,
    reduction: Reduction,
    terms: Terms = PLAIN,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    """A target with no source gets zeros, before the epilogue."""
    path = _portable
    if table.has_kernels(rows.dtype):
        path = device.kernels("sparse.channelwise.kernel").launch
    elif suits_cpu_kernels(rows, *terms):
        path = device.kernels("sparse.channelwise.cpu_kernel").launch
    return path(rows.contiguous(), table, reduction, terms, epilogue)


def _portable(
    rows: Tensor, table: Table, reduction: Reduction, terms: Terms, epilogue: Epilogue
) -> Tensor:
    wide = widened(rows.dtype)
    out = rows.new_zeros(len(table.neighbours), rows.shape[1], dtype=wide)
    if reduction == "max":
        out.masked_fill_(table.counts > 0, -torch.inf)
    has_nan = terms.of_targets is not None and bool(terms.of_targets.sum(dtype=wide).isnan())
    for tap, (sources, targets) in enumerate(table.pairs_by_tap):
        values = rows.index_select(0, sources).to(wide)
        if terms.by_tap is not None:
            values *= terms.by_tap[tap]
        if terms.by_pair is not None:
            values *= terms.by_pair[targets, tap, None]
        if terms.of_targets is not None and terms.of_sources is not None:
            own = terms.of_targets.index_select(0, targets)
            rivals = terms.of_sources.index_select(0, sources)
            # On a CPU, only masks of floats get vector instructions.
            tied = ties(own, rivals) if has_nan else own.eq_(rivals)
            values = torch.ops.aten.threshold_backward(values, tied.to(wide), 0)
        # No target repeats within a tap, so the order is fixed on any device.
        if reduction == "max":
            out.index_copy_(0, targets, torch.maximum(out.index_select(0, targets), values))
        else:
            out.index_add_(0, targets, values)
    if reduction == "mean":
        out /= table.counts.clamp(min=1)
    return epilogue.overwrite(out).to(rows.dtype)
