"""Searches for the portable path. On a CPU, NumPy's are two to eight times as fast as PyTorch's."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxtile.runtime.operator import is_plain


def true_places(mask: Tensor) -> Tensor:
    """Where the flattened mask is true, in ascending order."""
    if mask.is_cpu and is_plain(mask):
        return torch.from_numpy(np.flatnonzero(mask.numpy()))
    return torch.nonzero(mask.flatten())[:, 0]


def sorted_places(known: Tensor, wanted: Tensor) -> Tensor:
    """For each wanted value, the first place in the sorted `known` that holds no less."""
    if wanted.is_cpu and is_plain(wanted):
        return torch.from_numpy(np.searchsorted(known.numpy(), wanted.numpy()))
    return torch.searchsorted(known, wanted)


def run_starts(values: NDArray[Any]) -> NDArray[Any]:
    """Where each run of equal values begins."""
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)
