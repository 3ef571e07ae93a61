"""Grouping in PyTorch, with one host read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.sparse.geometry import MAX_AXIS_SIZE, MAX_CELLS, linear_keys
from voxtile.sparse.lattice import Lattice
from voxtile.sparse.segments import Segments


class Groups(NamedTuple):
    """The first two mean nothing unless the samples and the shape are within their limits."""

    members: Segments
    coords: Tensor  # int32, sorted
    origin: Tensor
    shape: list[int]
    samples: range  # holds them all, and starts below 0 only if they do


def _extreme(values: Tensor, initial: float, which: str) -> Tensor:
    """The "amin" or "amax" over rows, of which there may be none."""
    extreme: Tensor = getattr(values, which)(0) if len(values) else values.sum(0) + initial
    return extreme


def _sent(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _cells(
    positions: Tensor, sizes: tuple[float, ...], lattice: Lattice | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each point's cell, whether it is kept, and the grid's origin and shape, all on the device."""
    kept = positions.isfinite().all(1)
    if lattice is None:
        lowest = _extreme(torch.where(kept[:, None], positions, math.inf), 0, "amin")
        origin = lowest.nan_to_num(posinf=0)
    else:
        origin = _sent(lattice.origin, positions.dtype, positions.device)
    # Dividing by a tensor is exactly rounded. On a GPU, a scalar would become a reciprocal.
    quotients = (positions - origin) / _sent(sizes, positions.dtype, positions.device)
    cells = torch.where(kept[:, None], quotients, -1).floor().clamp(-1, 2 * MAX_AXIS_SIZE).long()
    if lattice is None:
        return cells, kept, origin, _extreme(cells, -1, "amax") + 1
    shape = _sent(lattice.shape, torch.int64, positions.device)
    return cells, ((cells >= 0) & (cells < shape)).all(1), origin, shape


def group(
    cloud: Tensor, samples: Tensor | None, sizes: tuple[float, ...], lattice: Lattice | None
) -> Groups:
    """With no `lattice`, the grid holds every finite point."""
    positions = cloud[:, : len(sizes)].to(widened(cloud.dtype))
    cells, kept, origin, shape = _cells(positions, sizes, lattice)
    samples = cells.new_zeros(len(cells)) if samples is None else samples.long()
    coords = torch.cat([samples[:, None], cells], dim=1)
    limits = torch.cat([_extreme(samples, 0, "amax")[None] + 1, shape])
    keys, order = torch.sort(torch.where(kept, linear_keys(coords, limits), MAX_CELLS), stable=True)
    real = keys != MAX_CELLS
    ranks = (real & (keys.diff(prepend=keys.new_full((1,), -1)) != 0)).cumsum(0) - 1
    facts = _extreme(ranks, -1, "amax") + 1, real.sum(), _extreme(samples, 0, "amin")
    count, survivors, lowest, used, *extents = torch.cat([torch.stack(facts), limits]).tolist()

    rows = torch.empty_like(ranks).scatter_(0, order, torch.where(real, ranks, -1))
    offsets = torch.searchsorted(ranks[:survivors], torch.arange(count + 1, device=cloud.device))
    members = Segments(rows, order[:survivors], offsets)
    return Groups(members, coords[order[offsets[:-1]]].int(), origin, extents, range(lowest, used))
