"""Padding and ReLU as modules. None has parameters."""

from collections.abc import Sequence

from torch import Tensor, nn

from voxtile.activation.ops import relu, relu_
from voxtile.arguments import PerAxis
from voxtile.padding import ops
from voxtile.padding.fill import Number
from voxtile.padding.ops import Amounts, Modes


class Pad(nn.Module):
    """`vt.pad`. Earlier frames may be passed after `x`."""

    def __init__(
        self, pad: Amounts, mode: Modes = "constant", value: Number = 0, *, history_axis: int = -3
    ) -> None:
        super().__init__()
        self.pad, self.mode, self.value, self.history_axis = pad, mode, value, history_axis

    def forward(self, x: Tensor, history: Tensor | None = None) -> Tensor:
        rule = self.pad, self.mode, self.value
        return ops.pad(x, *rule, history=history, history_axis=self.history_axis)

    def extra_repr(self) -> str:
        return f"{self.pad}, mode={self.mode!r}, value={self.value}"


class ReplicationPad3d(nn.Module):
    def __init__(self, padding: PerAxis) -> None:
        super().__init__()
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return ops.replication_pad3d(x, self.padding)

    def extra_repr(self) -> str:
        return f"{self.padding}"


class PadToMultiple(nn.Module):
    def __init__(
        self, tiles: int | Sequence[int | None], value: Number = 0, *, mode: str = "constant"
    ) -> None:
        super().__init__()
        self.tiles, self.value, self.mode = tiles, value, mode

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad_to_multiple(x, self.tiles, self.value, mode=self.mode)

    def extra_repr(self) -> str:
        return f"{self.tiles}, value={self.value}, mode={self.mode!r}"


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        return relu_(input) if self.inplace else relu(input)
