"""A call like an earlier one skips its checks and choices, which take longer than its launch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from voxtile.gemm.matrices import Facts, facts, with_typical_rows
from voxtile.runtime import device
from voxtile.runtime.operator import is_plain, is_transformed, is_watched

Run = Callable[..., Tensor]
Tensors = tuple[Any, ...]  # as the user gave them, so not yet known to be tensors
MOST_KEPT = 1024

_RUNS: dict[Hashable, Run] = {}


def _situation(operands: Tensors, addends: Tensors, sparse: bool) -> list[Any] | None:
    """All that checks and plans may depend on, or None if the tensors are not ordinary ones."""
    a = operands[0]
    if is_watched() or is_transformed() or not is_plain(a) or a.is_nested:
        return None
    place, dtype = a.device, a.dtype
    found = [place, device.kernel_chip(place), dtype is torch.float32 and device.tf32_allowed()]
    found += torch.is_grad_enabled(), a.numel() == 0, dtype, a.requires_grad
    others: list[Facts] = []
    for other in operands[1:] + addends:
        if other is not None:
            if not is_plain(other) or other.is_nested:
                return None
            found += other.device, other.dtype, other.requires_grad
        others.append(facts(other))
    own, weights = facts(a, sparse), len(operands) - 1
    if not sparse:
        own = with_typical_rows(own, others[:weights], others[weights:])
    return [own, *others, *found]


def run_prepared(
    prepare: Callable[..., Run],
    operands: Tensors,
    addends: Tensors,
    sparse: bool,
    *options: Hashable,
) -> Tensor:
    """`prepare(tensors, sparse, *options)` checks a call, and gives a function of its tensors.

    That must hold no tensor. It must suit any number of rows if `sparse`, and otherwise any with
    the same typical rows.
    """
    tensors, situation = operands + addends, _situation(operands, addends, sparse)
    if situation is None:
        return prepare(tensors, sparse, *options)(*tensors)
    key = prepare, sparse, options, *situation
    run = _RUNS.get(key)
    if run is None:
        if len(_RUNS) >= MOST_KEPT:
            _RUNS.clear()
        run = _RUNS[key] = prepare(tensors, sparse, *options)
    return run(*tensors)
