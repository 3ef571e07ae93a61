"""The public padding functions, and the checks of their arguments."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from voxtile.arguments import PerAxis, check_strided, integers
from voxtile.padding.autograd import PAD
from voxtile.padding.fill import Number, fill_tensor
from voxtile.padding.geometry import MAX_RANK, MODES

Amounts = Sequence[int] | Sequence[Sequence[int]]
Modes = str | Sequence[str]
Value = Number | Tensor | None


def _rule(pad: Any, mode: Any, rank: int) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Flat amounts and one mode for each pair, both from the last axis on."""
    if not isinstance(pad, (tuple, list)):
        if not hasattr(pad, "tolist") or pad.ndim == 0:
            raise TypeError(
                f"pad must be a list of amounts or of (before, after) pairs, got {pad!r}"
            )
        pad = pad.tolist()
    in_pairs = len(pad) > 0 and isinstance(pad[0], (tuple, list))
    if in_pairs:
        pairs = [integers("each pair of pad", pair) for pair in pad]
        if len(pairs) not in (1, rank) or any(len(pair) != 2 for pair in pairs):
            raise ValueError(f"pad needs a (before, after) pair for each of {rank} axes, got {pad}")
        pad = [amount for pair in pairs[::-1] * (rank // len(pairs)) for amount in pair]
    amounts = integers("pad", pad)
    count = len(amounts) // 2
    if len(amounts) % 2 or count > rank:
        raise ValueError(f"pad needs two amounts for each of at most {rank} axes, got {amounts}")

    if mode in MODES:
        return amounts, (mode,) * count
    if not isinstance(mode, (tuple, list)) or any(name not in MODES for name in mode):
        raise ValueError(f"mode must be one of {', '.join(MODES)}, or a list of them, got {mode!r}")
    if len(mode) != count:
        raise ValueError(f"mode needs one name for each of the {count} axes of pad, got {mode}")
    return amounts, tuple(mode[::-1] if in_pairs else mode)


def _number(value: Any) -> Number:
    """A NumPy scalar or the like as Python's own."""
    if not isinstance(value, numbers.Number) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"value must be a number or a 0-d tensor, got {value!r}")
    number: Number = value.item() if hasattr(value, "item") else float(value)
    return number


def _checked_history_axis(x: Tensor, history: Tensor, axis: int) -> int:
    check_strided("history", history)
    if history.dtype != x.dtype:
        raise TypeError(f"history is {history.dtype}, but x is {x.dtype}")
    if history.device != x.device:
        raise ValueError(f"history is on {history.device}, but x is on {x.device}")
    (axis,) = integers("history_axis", [axis])
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"history_axis {axis} is not an axis of x, which has {x.ndim}")
    axis %= x.ndim
    if history.ndim != x.ndim or any(
        history.shape[other] != x.shape[other] for other in range(x.ndim) if other != axis
    ):
        raise ValueError(
            f"history must have the shape of x except on axis {axis}, "
            f"got {tuple(history.shape)} and {tuple(x.shape)}"
        )
    return axis


def pad(
    x: Tensor,
    pad: Amounts,
    mode: Modes = "constant",
    value: Value = 0,
    *,
    history: Tensor | None = None,
    history_axis: int = -3,
) -> Tensor:
    """Pad or crop any axes of `x`, in one pass.

    `pad` is `F.pad`'s flat list, last axis first, or NumPy's (before, after) pairs, first axis
    first. `mode` is one name, or a name for each axis in the same order. With `history`, the result
    is that of padding `torch.cat([history, x], history_axis)`.
    """
    check_strided("x", x)
    rank = x.ndim
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"x needs 1 to {MAX_RANK} axes, got {rank}")
    amounts, modes = _rule(pad, mode, rank)
    fill = None
    if not isinstance(value, (int, float, complex)):
        if isinstance(value, Tensor):
            fill, value = fill_tensor(value, x), 0
        else:
            value = 0 if value is None else _number(value)
    if modes and "constant" not in modes and (fill is not None or value != 0):
        raise ValueError(f"value is for constant mode, but mode is {mode!r}")
    axis = 0 if history is None else _checked_history_axis(x, history, history_axis)
    return PAD(x, history, fill, value, amounts, modes, axis)


def replication_pad3d(x: Tensor, padding: PerAxis) -> Tensor:
    """Repeat the borders of a 4-D or 5-D tensor, by one amount or by six in `F.pad`'s order."""
    check_strided("x", x)
    if x.ndim not in (4, 5):
        raise ValueError(f"x must be [C, D, H, W] or [N, C, D, H, W], got {tuple(x.shape)}")
    amounts = integers("padding", padding if hasattr(padding, "__iter__") else [padding] * 6)
    if len(amounts) != 6:
        raise ValueError(f"padding needs one amount or six, got {amounts}")
    return PAD(x, None, None, 0, amounts, ("replicate",) * 3, 0)


def pad_to_multiple(
    x: Tensor, tiles: int | Sequence[int | None], value: Value = 0, *, mode: str = "constant"
) -> Tensor:
    """Round the trailing axes up to multiples of `tiles`, at their ends. None skips an axis."""
    check_strided("x", x)
    listed = tiles if isinstance(tiles, Iterable) else [tiles]
    sizes = integers("tiles", [1 if tile is None else tile for tile in listed])
    if len(sizes) > x.ndim or any(size < 1 for size in sizes):
        raise ValueError(
            f"tiles needs a positive size or None for at most {x.ndim} axes, got {tiles}"
        )
    amounts: list[int] = []
    for back, size in enumerate(sizes[::-1]):
        length = x.shape[-1 - back]
        # With `-length % size`, Inductor takes minutes over a reduction of the result.
        amounts += 0, (length + size - 1) // size * size - length
    return pad(x, amounts, mode, value)
