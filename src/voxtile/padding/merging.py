"""Fewer axes mean fewer divisions: merge those that read like one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxtile.padding.geometry import Axis


class Source(NamedTuple):
    """An axis, with the strides of the tensors that are read along it."""

    axis: Axis
    stride: int
    history_stride: int = 0
    joined: bool = False

    def absorbs(self, inner: "Source") -> bool:
        """Whether both axes read like one: the outer moves the inner's elements as a block."""
        length = inner.axis.length
        return (
            inner.axis.is_plain
            and self.axis.mode in ("constant", "circular")
            and not (self.joined or inner.joined)
            and self.stride == length * inner.stride
            and self.history_stride == length * inner.history_stride
        )


def merge_axes(sources: Sequence[Source]) -> list[Source]:
    """The fewest axes that read alike. The outermost is plain, so batch size 1 is no new class."""
    merged: list[Source] = []
    for source in sources:
        if source.axis.is_plain and source.axis.length == 1 and not source.joined:
            continue
        if merged and source.absorbs(inner := merged[-1]):
            mode, *extents = source.axis
            merged[-1] = inner._replace(axis=Axis(mode, *(e * inner.axis.length for e in extents)))
        else:
            merged.append(source)
    if not merged or not merged[-1].axis.is_plain or merged[-1].joined:
        merged.append(Source(Axis("constant", 1), 0))
    return merged


def in_vectors(sources: list[Source], run: int, has_history: bool) -> list[Source] | None:
    """The axes counted in vectors of `run` elements, if all sources lie in aligned vectors."""
    (mode, *extents), stride, history_stride, joined = sources[0]
    strides = [stride for source in sources[1:] for stride in source[1:3]]
    if mode not in ("constant", "circular") or joined or math.gcd(run, *extents, *strides) < run:
        return None
    if stride != 1 or history_stride != has_history:
        return None
    outer = [Source(axis, a // run, b // run, joined) for axis, a, b, joined in sources[1:]]
    return [Source(Axis(mode, *(e // run for e in extents)), stride, history_stride), *outer]
