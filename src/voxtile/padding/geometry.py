"""What a pad does to each axis, which pads are valid, and how the result is laid out."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from voxtile.runtime.indexing import ceil_div

MODES = "constant", "replicate", "reflect", "symmetric", "circular"
MAX_RANK = 8
# The modes as kernels tell them apart. From `replicate` on, an element may be shown again.
Rule = IntEnum("Rule", "plain constant replicate mirror circular")


class Borders(NamedTuple):
    """Bounds on how often the output shows an input index.

    It does at most once from `head` to before `tail`, and within `edge` of either end.
    """

    head_copies: int
    tail_copies: int
    head: int
    tail: int
    edge: int = 0


class Axis(NamedTuple):
    """Output index o shows what `mode` puts at input index o - before."""

    mode: str
    length: int
    before: int = 0
    after: int = 0

    @property
    def size(self) -> int:
        return self.before + self.length + self.after

    @property
    def is_plain(self) -> bool:
        return self.before == 0 and self.after == 0

    @property
    def kept(self) -> int:
        """The length that cropping leaves."""
        return self.length + min(self.before, 0) + min(self.after, 0)

    @property
    def crops_first(self) -> bool:
        """Whether the border is made from what cropping leaves, not from the whole input."""
        return self.mode in ("constant", "circular")

    @property
    def mirrors(self) -> bool:
        return self.mode in ("reflect", "symmetric")

    @property
    def rule(self) -> Rule:
        return Rule["plain" if self.is_plain else "mirror" if self.mirrors else self.mode]

    @property
    def repeats(self) -> bool:
        return self.rule >= Rule.replicate

    @property
    def period(self) -> int:
        """After how many indices a border repeats."""
        if self.mirrors:
            return 2 * self.length - 2 * (self.mode == "reflect")
        return self.kept if self.mode == "circular" else 1

    @property
    def borders(self) -> Borders:
        before, after = max(self.before, 0), max(self.after, 0)
        if self.mode == "constant":
            return Borders(1, 1, 0, self.length)
        if self.mode == "replicate":
            return Borders(1 + before, 1 + after + before * (self.length == 1), 1, self.length - 1)
        periods = ceil_div(self.size, self.period)
        if self.mode == "circular":
            start = before - self.before
            return Borders(periods, periods, start + after, start + self.kept - before)
        skipped = int(self.mode == "reflect")
        copies = 2 * periods if before else 1, 2 * periods if after else 1
        edge = skipped * (max(before, after) < self.length - 1)
        return Borders(*copies, before + skipped, self.length - after - skipped, edge)

    def simplified(self) -> "Axis":
        """The same rule in its plainest mode, with no crop much longer than the input."""
        mode, length, before, after = self
        if before <= 0 and after <= 0:
            return self._replace(mode="constant")
        if self.crops_first:
            return self
        if length == 1:
            return Axis("replicate", 1, 0, before + after)
        crop = -min(before, after, 0)
        spared = crop - (crop % self.period if self.mirrors else min(crop, length - 1))
        shift = spared if before < 0 else -spared
        return Axis(mode, length, before + shift, after - shift)

    def fault(self) -> str | None:
        """Why the axis cannot be padded. Cropping follows PyTorch's rule for each mode."""
        if self.is_plain:
            return None
        if isinstance(self.size, int) and self.size >= 2**62:
            return "no tensor can be that long"
        if self.crops_first and self.kept < 0:
            return "it crops more than the axis holds"
        available = self.kept if self.crops_first else self.length
        if self.mode != "constant" and available == 0 and self.size > 0:
            return "there is nothing to repeat"
        if not self.crops_first and self.size < 1:
            return "nothing would be left"
        return None


def checked_axes(shape: Sequence[int], amounts: Sequence[int], modes: Sequence[str]) -> list[Axis]:
    """Every axis in order, from amounts and modes that start at the last axis."""
    axes = [Axis("constant", length) for length in shape]
    for back, mode in enumerate(modes):
        index = len(shape) - 1 - back
        axes[index] = axis = Axis(mode, shape[index], amounts[2 * back], amounts[2 * back + 1])
        if fault := axis.fault():
            raise ValueError(
                f"pad ({axis.before}, {axis.after}) does not suit axis {index}, of length "
                f"{axis.length}, in {mode} mode: {fault}"
            )
    return axes


def suits_pytorch(shape: Sequence[int], amounts: Sequence[int], mode: str) -> bool:
    """Whether `F.pad` surely takes a pad that we take. Its limits are tighter."""
    if mode == "constant":
        return True
    if mode == "symmetric" or len(amounts) not in (2, 4, 6) or min(amounts) < 0:
        return False
    spare = {"replicate": max(amounts), "reflect": -1, "circular": 0}[mode]
    return len(shape) - len(amounts) // 2 in (1, 2) and all(
        amount <= shape[-1 - place // 2] + spare for place, amount in enumerate(amounts)
    )


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The result's axes, innermost first: channels-last if the input is, else contiguous."""
    rank = len(shape)
    if rank in (4, 5) and shape[1] > 1 and strides[1] > 0:
        order = [1, *range(rank - 1, 1, -1), 0]
        telling = order[:-1] if shape[0] == 1 else order
        if all(strides[b] >= strides[a] * shape[a] for a, b in pairwise(telling)):
            return order
    return list(range(rank - 1, -1, -1))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step = step * (shape[axis] if shape[axis] != 0 else 1)
    return strides


class Layout(NamedTuple):
    """The result of a call."""

    shape: list[int]
    strides: list[int]
    order: list[int]
    axes: list[Axis]


def pad_layout(
    shape: Sequence[int],
    strides: Sequence[int],
    amounts: Sequence[int],
    modes: Sequence[str],
    history_length: int,
    history_axis: int,
) -> Layout:
    joined = list(shape)
    joined[history_axis] += history_length
    axes, order = checked_axes(joined, amounts, modes), _memory_order(shape, strides)
    sizes = [axis.size for axis in axes]
    return Layout(sizes, _dense_strides(sizes, order), order, axes)


def fold_layout(
    shape: Sequence[int], strides: Sequence[int], amounts: Sequence[int], modes: Sequence[str]
) -> Layout:
    sizes, order = list(shape), _memory_order(shape, strides)
    for place, amount in enumerate(amounts):
        sizes[-1 - place // 2] -= amount
    return Layout(sizes, _dense_strides(sizes, order), order, checked_axes(sizes, amounts, modes))
