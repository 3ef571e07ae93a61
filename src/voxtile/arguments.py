"""Checks of the arguments that several operators take."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

PerAxis = int | Sequence[int]
_INTEGERS: Any = int, torch.SymInt  # `operator.index` would pin a symbolic size to its value


def check_strided(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, not a sparse, nested or quantized one")


def integers(name: str, values: Iterable[Any]) -> tuple[int, ...]:
    try:
        return tuple([v if isinstance(v, _INTEGERS) else operator.index(v) for v in values])
    except TypeError:
        raise TypeError(f"{name} must hold integers, got {values!r}") from None


def per_axis(name: str, value: PerAxis, ndim: int) -> tuple[int, ...]:
    """One integer for each axis, from one for all or from a sequence."""
    if type(value) is int:
        return (value,) * ndim
    if type(value) is tuple and len(value) == ndim and set(map(type, value)) == {int}:
        return value
    is_several = type(value) is tuple or type(value) is list or isinstance(value, Iterable)
    values = integers(name, value if is_several else [value] * ndim)  # type: ignore[arg-type]
    if len(values) != ndim:
        raise ValueError(f"{name} needs one value or {ndim}, one for each axis, got {value!r}")
    return values
