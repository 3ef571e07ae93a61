"""Padding and its gradient in PyTorch, for the CPU and whatever the kernels do not take."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from voxtile.padding.geometry import Axis


class _Copy(NamedTuple):
    target: int
    source: int
    length: int
    flipped: bool = False


def _copies_after(axis: Axis) -> Iterator[_Copy]:
    """Fill the border after the input, by copies that double in length."""
    end = axis.before + axis.length
    begin = end - 1 if axis.mode == "replicate" else axis.before
    if axis.mirrors and axis.after > 0:
        edge = int(axis.mode == "reflect")
        length = min(axis.after, axis.length - edge)
        yield _Copy(end, end - edge - length, length, flipped=length > 1)
        end += length
    while end < axis.size:
        span = (end - begin) // axis.period * axis.period
        length = min(span, axis.size - end)
        yield _Copy(end, end - span, length)
        end += length


def _border_copies(axis: Axis) -> list[_Copy]:
    copies = list(_copies_after(axis))
    for target, source, length, flipped in _copies_after(
        axis._replace(before=axis.after, after=axis.before)
    ):
        last = axis.size - length
        copies.append(_Copy(last - target, last - source, length, flipped))
    return copies


def _stages(axes: Sequence[Axis]) -> tuple[list[slice], list[Axis], list[slice]]:
    """A pad as three steps: a crop of the input, a pad that only grows, and a crop of that."""
    first, growth, last = [], [], []
    for axis in axes:
        start, grown = max(-axis.before, 0), (max(axis.before, 0), max(axis.after, 0))
        if axis.crops_first:
            first.append(slice(start, start + axis.kept))
            growth.append(Axis(axis.mode, axis.kept, *grown))
            last.append(slice(None))
        else:
            first.append(slice(None))
            growth.append(Axis(axis.mode, axis.length, *grown))
            last.append(slice(start, start + axis.size))
    return first, growth, last


def _centre(axes: Sequence[Axis]) -> tuple[slice, ...]:
    return tuple(slice(axis.before, axis.before + axis.length) for axis in axes)


def pad(out: Tensor, x: Tensor, axes: Sequence[Axis], fill: Tensor) -> None:
    first, growth, last = _stages(axes)
    shape = tuple(axis.size for axis in growth)
    whole = out if shape == out.shape else out.new_empty(shape)
    centre = _centre(growth)
    whole[centre] = x[tuple(first)]
    for dim, axis in reversed(list(enumerate(growth))):
        part = whole[centre[:dim]]
        if axis.is_plain:
            continue
        if axis.mode == "constant":
            part.narrow(dim, 0, axis.before).copy_(fill)
            part.narrow(dim, axis.size - axis.after, axis.after).copy_(fill)
            continue
        for target, source, length, flipped in _border_copies(axis):
            values = part.narrow(dim, source, length)
            part.narrow(dim, target, length).copy_(values.flip(dim) if flipped else values)
    if whole is not out:
        out.copy_(whole[tuple(last)])


def fold(out: Tensor, grad: Tensor, axes: Sequence[Axis]) -> None:
    """Undo the steps of `pad` from last to first, adding each copy's gradient to its source's."""
    first, growth, last = _stages(axes)
    shape, whole = tuple(axis.size for axis in growth), grad
    if any(axis.mode != "constant" for axis in growth):
        wide = torch.complex64 if grad.is_complex() else torch.float32
        if grad.dtype.itemsize > wide.itemsize:
            wide = grad.dtype
        if shape == grad.shape:
            whole = grad.to(wide, copy=True)
        else:
            whole = grad.new_zeros(shape, dtype=wide)
            whole[tuple(last)] = grad
    centre = _centre(growth)
    for dim, axis in enumerate(growth):
        if axis.mode != "constant":
            part = whole[centre[:dim]]
            for target, source, length, flipped in reversed(_border_copies(axis)):
                values = part.narrow(dim, target, length)
                part.narrow(dim, source, length).add_(values.flip(dim) if flipped else values)
    if any(grown.length < axis.length for grown, axis in zip(growth, axes, strict=True)):
        out.zero_()
    out[tuple(first)] = whole[centre]
