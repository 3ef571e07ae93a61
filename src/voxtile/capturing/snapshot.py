"""Tell whether a model still is what a graph was made from."""

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from voxtile.capturing.tape import Call

PARTS = "__dict__", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"


class Snapshot:
    """A graph reads weights where they lie, so it sees edits of their values, but nothing else."""

    def __init__(self, model: Any, calls: Sequence[Call]) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        self._parts = [getattr(module, part) for module in modules for part in PARTS]
        self._sizes = list(map(len, self._parts))
        self._filled = [part.values() for part in self._parts if part]
        self._members = list(chain.from_iterable(self._filled))
        used = tree_leaves([(call.args, call.kwargs) for call in calls])
        self._tensors = [each for each in used if isinstance(each, Tensor)]
        self._memory = [each.detach() for each in self._tensors]  # which the graph still reads
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def is_current(self) -> bool:
        return (
            list(map(len, self._parts)) == self._sizes
            and all(map(operator.is_, chain.from_iterable(self._filled), self._members))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )
