"""Tell whether a model still is what a graph was made from."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from voxtile.capturing.tape import Call

PARTS = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"


class Snapshot:
    """A graph reads weights where they lie, so it sees edits of their values, but nothing else."""

    def __init__(self, model: Any, calls: Sequence[Call]) -> None:
        self._modules = list(model.modules()) if isinstance(model, nn.Module) else []
        self._parts = [getattr(module, part) for module in self._modules for part in PARTS]
        used = tree_leaves([(call.args, call.kwargs) for call in calls])
        self._tensors = [each for each in used if isinstance(each, Tensor)]
        # These keep what the graph reads, and the identities below, from being used again.
        self._kept = [each.detach() for each in self._tensors], list(self._members())
        self._state = self._read()

    def _members(self) -> "chain[Any]":
        return chain.from_iterable([part.values() for part in self._parts if part])

    def _read(self) -> tuple[list[Any], ...]:
        return (
            [module.training for module in self._modules],
            list(map(id, self._members())),
            list(map(Tensor.data_ptr, self._tensors)),
        )

    def is_current(self) -> bool:
        return self._read() == self._state
