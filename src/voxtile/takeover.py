"""`use_kernels`: run an unchanged model's calls to PyTorch on voxtile's kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxtile.dtypes import COMMON
from voxtile.padding.geometry import suits_pytorch
from voxtile.padding.ops import pad as our_pad
from voxtile.runtime import device
from voxtile.runtime.operator import is_plain, is_transformed, is_watched

# Below these input sizes, the host time that we add exceeds the GPU time that we save.
LEAST_ELEMENTS = {"constant": 10**7, "replicate": 4 * 10**6, "reflect": 3 * 10**6, "circular": 0}


def _pad(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor | None:
    """`F.pad` on our kernels, or None to leave the call, and any error, to PyTorch."""
    if (
        is_watched()
        or not (isinstance(input, Tensor) and isinstance(mode, str))
        or input.numel() <= LEAST_ELEMENTS.get(mode, torch.inf)
        or is_transformed()
        or not (is_plain(input) and input.dtype in COMMON)
        or device.kernel_chip(input.device) is None
        or not isinstance(value, (int, float, type(None)))
        or not (isinstance(pad, (tuple, list)) and all(type(amount) is int for amount in pad))
        or not suits_pytorch(input.shape, pad, mode)
    ):
        return None
    # A checkpoint may redo this pad outside the scope, and expects the same saved tensors then.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    saves = hooks and input.requires_grad and torch.is_grad_enabled()
    if saves and mode == "replicate" and torch.are_deterministic_algorithms_enabled():
        return None  # here PyTorch saves index tensors of its own making
    try:
        out = our_pad(input, pad, mode, value)
    except ValueError:
        return None
    if saves and mode in ("replicate", "reflect"):
        hooks[0](input)
    return out


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {F.pad: _pad}


class _Takeover(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # PyTorch suspends this mode while it runs, so no call made here comes back to it.
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func in _REPLACEMENTS:
            out = _REPLACEMENTS[func](*args, **kwargs)
            if out is not None:
                return out
        return func(*args, **kwargs)


def use_kernels() -> TorchFunctionMode:
    """A `with` scope in which this thread's `F.pad` calls run on our kernels, where that is faster.

    That includes `nn.*Pad*d` modules, convolutions with a `padding_mode`, and the backward pass.
    """
    return _Takeover()
