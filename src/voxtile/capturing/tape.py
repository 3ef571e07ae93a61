"""Recorded operators, and how they run again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map_only


class CaptureError(RuntimeError):
    """The model does something that a graph could not repeat on another scan."""


@dataclass(eq=False)
class Value:
    """A tensor that the model made. An edit in place makes a new value of the same memory."""

    level: int | None  # the sites that its first axis runs over, if any
    form: tuple[Any, ...] = ()  # its dtype and its other sizes


@dataclass(eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value | None]
    mutates: bool = False

    def inputs(self) -> Iterator[Value]:
        return (each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Value))


def play(calls: Sequence[Call], values: dict[Value, Any], wanted: Sequence[Value]) -> list[Any]:
    """Run the calls from `values`. Each tensor is dropped after its last use."""
    last_use = {value: call for call in calls for value in call.inputs() if value not in wanted}
    for call in calls:
        args, kwargs = tree_map_only(Value, values.__getitem__, (call.args, call.kwargs))
        results = zip(call.outputs, tree_leaves(call.function(*args, **kwargs)), strict=True)
        values.update((value, tensor) for value, tensor in results if value is not None)
        for value in call.inputs():
            if last_use.get(value) is call:
                values.pop(value, None)
    return [values[value] for value in wanted]


def without_unused(calls: Sequence[Call], wanted: Sequence[Value]) -> list[Call]:
    needed, kept = set(wanted), []
    for call in reversed(calls):
        if call.mutates or needed.intersection(call.outputs):
            needed.update(call.inputs())
            kept.append(call)
    return kept[::-1]
