"""A table's pairs, a band of target rows at a time, for the portable products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxtile.runtime.searching import sorted_places, true_places


class Band(NamedTuple):
    """Its pairs are numbered tap by tap."""

    sources: tuple[Tensor, ...]  # the rows of each tap
    counts: list[int]  # their number
    by_target: Tensor  # the pairs' numbers, by target row and then by tap
    starts: Tensor  # of each target row in `by_target`

    @staticmethod
    def of(neighbours: Tensor) -> "Band":
        (targets, taps), by_tap = neighbours.shape, neighbours.T.contiguous()
        occupied = by_tap >= 0
        entries = true_places(occupied)
        bounds = torch.arange(taps + 1, device=entries.device) * targets
        counts = sorted_places(entries, bounds).diff().tolist()
        ranks = occupied.cumsum(0, dtype=torch.int32)
        starts = ranks[-1].cumsum(0, dtype=torch.int32) - ranks[-1]
        places = ranks.add_(starts - 1).view(-1).index_select(0, entries)
        numbers = torch.arange(len(entries), dtype=torch.int32, device=entries.device)
        by_target = torch.empty_like(numbers).scatter_(0, places.long(), numbers)
        sources = by_tap.view(-1).index_select(0, entries).split_with_sizes(counts)
        return Band(sources, counts, by_target, starts)

    def sums(self, of_pairs: Tensor) -> Tensor:
        """For each target, the sum of its pairs' rows, in a fixed order on any device."""
        return F.embedding_bag(self.by_target, of_pairs, self.starts, mode="sum")
