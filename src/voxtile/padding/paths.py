"""Run a pad or its gradient on the path that suits it. Amounts and modes start at the last axis."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import COMMON, WORDS
from voxtile.padding import portable
from voxtile.padding.fill import Number, fill_bits
from voxtile.padding.geometry import fold_layout, pad_layout, suits_pytorch
from voxtile.padding.launches import Shape, fold_launch, pad_launch
from voxtile.padding.wide import fold_ends_apart, wide_axis
from voxtile.runtime import device
from voxtile.runtime.indexing import VECTOR_BYTES


@lru_cache(maxsize=1024)
def _strides_if_pytorch_serves(
    shape: Shape, strides: Shape, amounts: Shape, modes: tuple[str, ...]
) -> Shape | None:
    """The result's strides, if the pad is one for which PyTorch has a good CPU kernel."""
    layout = pad_layout(shape, strides, amounts, modes, 0, 0)
    if len(set(modes)) != 1 or 0 in shape or not suits_pytorch(shape, amounts, modes[0]):
        return None
    drops_channels_last = modes[0] == "circular" and layout.order[0] != len(shape) - 1
    return None if drops_channels_last else tuple(layout.strides)


def _laid_out(result: Tensor, strides: Shape) -> Tensor:
    if result.stride() == strides:
        return result
    return result.new_empty_strided(result.shape, strides).copy_(result)


def _words(*tensors: Any) -> list[Any]:
    return [t if t is None else t.view(WORDS[t.dtype.itemsize]) for t in tensors]


def pad(
    x: Tensor,
    history: Tensor | None,
    fill: Tensor | None,
    value: Number,
    amounts: Sequence[int],
    modes: Sequence[str],
    history_axis: int,
) -> Tensor:
    if device.kernel_chip(x.device) is not None:
        dtype, addresses, joined = x.dtype, x.data_ptr(), None
        if history is not None and history.shape[history_axis] == 0:
            history = None
        if history is not None:
            addresses |= history.data_ptr()
            joined = history.shape[history_axis], history_axis, history.stride()
        aligned = addresses % VECTOR_BYTES == 0
        launch = pad_launch(
            x.shape, x.stride(), dtype, aligned, tuple(amounts), tuple(modes), joined
        )
        if launch is not None:
            bits = fill_bits(value, dtype)
            out = x.new_empty_strided(launch.shape, launch.strides)
            tensors = (out, x, history, fill) if dtype in COMMON else _words(out, x, history, fill)
            launch.variant.launch(launch.programs, (*tensors, bits))
            return out
    elif x.is_cpu and history is None and fill is None and x.dtype in COMMON:
        strides = _strides_if_pytorch_serves(x.shape, x.stride(), tuple(amounts), tuple(modes))
        bits = fill_bits(value, x.dtype)
        # PyTorch passes the fill through a double, which would round a large integer.
        if strides is not None and (x.is_floating_point() or abs(bits) < 2**53):
            with torch._C._DisableAutocast():
                out = torch._C._nn.pad(x, amounts, modes[0], value.real)
            return _laid_out(out, strides)
    return portable_pad(x, history, fill, value, amounts, modes, history_axis)


def portable_pad(
    x: Tensor,
    history: Tensor | None,
    fill: Tensor | None,
    value: Number,
    amounts: Sequence[int],
    modes: Sequence[str],
    history_axis: int,
) -> Tensor:
    dtype, bits = x.dtype, fill_bits(value, x.dtype)
    length = 0 if history is None else history.shape[history_axis]
    layout = pad_layout(x.shape, x.stride(), amounts, modes, length, history_axis)
    if dtype not in COMMON and dtype not in (torch.complex64, torch.complex128):
        (x, history, fill), value = _words(x, history, fill), bits
    if history is not None:
        with torch._C._DisableAutocast():
            x = torch.cat([history, x], history_axis)
    if fill is None:
        fill = torch.full((), value, dtype=x.dtype, device=x.device)
    out = x.new_empty_strided(layout.shape, layout.strides)
    if out.numel():
        portable.pad(out, x, [axis.simplified() for axis in layout.axes], fill)
    return out if out.dtype == dtype else out.view(dtype)


def _fold_by_pytorch(grad: Tensor, amounts: Shape, modes: tuple[str, ...]) -> Tensor | None:
    """PyTorch's CPU kernels beat the portable path except on long, contiguous rows."""
    name = {"replicate": "replication", "reflect": "reflection"}.get(modes[0])
    accurate = grad.is_cpu and grad.dtype in (torch.float32, torch.float64)
    if not (name and accurate) or (grad.stride(-1) == 1 and grad.shape[-1] >= 64):
        return None
    layout = fold_layout(grad.shape, grad.stride(), amounts, modes)
    shape, strides = tuple(layout.shape), tuple(layout.strides)
    if _strides_if_pytorch_serves(shape, strides, amounts, modes) is None:
        return None
    backward = getattr(torch.ops.aten, f"{name}_pad{len(modes)}d_backward").default
    with torch._C._DisableAutocast():
        return _laid_out(backward(grad, grad.new_empty_strided(shape, strides), amounts), strides)


def fold(grad: Tensor, amounts: Sequence[int], modes: Sequence[str]) -> Tensor:
    """The gradient of a pad's input: for each element, the sum over its copies."""
    if all(mode == "constant" for mode in modes):
        return pad(grad, None, None, 0, [-amount for amount in amounts], modes, 0)
    amounts, modes = tuple(amounts), tuple(modes)
    if device.kernel_chip(grad.device) is not None:
        form = grad.shape, grad.stride(), grad.dtype
        if "replicate" in modes and (axis := wide_axis(*form, amounts, modes)) is not None:
            return fold_ends_apart(fold, grad, amounts, modes, axis)
        launch = fold_launch(*form, grad.data_ptr() % VECTOR_BYTES == 0, amounts, modes)
        if launch is not None:
            out = grad.new_empty_strided(launch.shape, launch.strides)
            launch.variant.launch(launch.programs, (out, grad))
            return out
    elif (folded := _fold_by_pytorch(grad, amounts, modes)) is not None:
        return folded
    return portable_fold(grad, amounts, modes)


def portable_fold(grad: Tensor, amounts: Sequence[int], modes: Sequence[str]) -> Tensor:
    layout = fold_layout(grad.shape, grad.stride(), amounts, modes)
    out = grad.new_empty_strided(layout.shape, layout.strides)
    if grad.numel() == 0:
        return out.zero_()
    portable.fold(out, grad, [axis.simplified() for axis in layout.axes])
    return out
