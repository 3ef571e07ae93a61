"""A neighbour table cut into runs of target rows, for the portable products."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """The pairs of some consecutive target rows, listed tap by tap."""

    rows: slice
    sources: Tensor
    targets: Tensor  # counted from the run's first row
    counts: list[int]  # for each tap
    places: Tensor  # [rows, taps]: 1 + the pair's place in the list, or 0 where there is none


def runs_of(neighbours: Tensor, pairs: int) -> list[Run]:
    """Each has about this many pairs."""
    by_tap = neighbours.T
    paired = by_tap >= 0
    # A sample of the rows tells their density well enough.
    step = max(min(pairs // len(by_tap) // 16, 64), 1)
    ends = paired[:, ::step].sum(0).cumsum(0) * step // pairs
    cuts = (torch.nonzero(ends.diff())[:, 0] + 1) * step
    edges = [0, *cuts.tolist(), len(neighbours)]
    return [_run(by_tap, paired, slice(*edge)) for edge in pairwise(edges) if edge[1]]


def _run(by_tap: Tensor, paired: Tensor, rows: slice) -> Run:
    taps, targets = torch.nonzero(paired[:, rows]).T.contiguous()
    starts = torch.searchsorted(taps, torch.arange(len(by_tap) + 1, device=taps.device))
    places = by_tap.new_zeros(rows.stop - rows.start, len(by_tap))
    numbers = torch.arange(1, len(taps) + 1, device=taps.device, dtype=places.dtype)
    places.view(-1).scatter_(0, taps.add(targets, alpha=len(by_tap)), numbers)
    return Run(rows, by_tap[:, rows][taps, targets].long(), targets, starts.diff().tolist(), places)
