"""`use_kernels`: run an unchanged model's calls to PyTorch on voxtile's kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voxtile.dtypes import COMMON, FLOATS
from voxtile.gemm.ops import matmul
from voxtile.gemm.product import gain_from_aligning
from voxtile.padding.geometry import suits_pytorch
from voxtile.padding.ops import pad as our_pad
from voxtile.runtime import device
from voxtile.runtime.operator import is_plain, is_transformed, is_watched

# Below these input sizes, the host time that we add exceeds the GPU time that we save.
LEAST_ELEMENTS = {"constant": 10**7, "replicate": 4 * 10**6, "reflect": 3 * 10**6, "circular": 0}
LEAST_OPERANDS = 2**17  # elements of a product's operands
LEAST_GAIN = 40  # microseconds of GPU time, likewise


def _saved_tensor_hooks(*tensors: Tensor | None) -> Any:
    """The hooks, if any, that would see what a call saves. A checkpoint sets them.

    It may redo the call outside the scope, and expects the same saved tensors then.
    """
    tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return tracked and torch._C._autograd._top_saved_tensors_default_hooks(False)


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
    hooks = _saved_tensor_hooks(input)
    if hooks and mode == "replicate" and torch.are_deterministic_algorithms_enabled():
        return None  # here PyTorch saves index tensors of its own making
    try:
        out = our_pad(input, pad, mode, value)
    except ValueError:
        return None
    if hooks and mode in ("replicate", "reflect"):
        hooks[0](input)
    return out


def _product(
    a: Any, b: Any, bias: Any = None, *, rank: int = 0, turn: bool = False
) -> Tensor | None:
    """a @ b + bias, or None as for `_pad`. `rank` is that which PyTorch's function insists on."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(bias, Tensor | None)):
        return None
    if (
        is_watched()
        or a.numel() + b.numel() < LEAST_OPERANDS
        or is_transformed()
        or not all(is_plain(t) and t.dtype in FLOATS for t in (a, b, bias) if t is not None)
        or min(a.ndim, b.ndim) < 2
        or (rank and not (a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2]))
        or (turn and b.ndim > 2)
    ):
        return None
    b = b.mT if turn else b
    if gain_from_aligning(a, b) < LEAST_GAIN or _saved_tensor_hooks(a, b, bias):
        return None
    try:
        return matmul(a, b, bias=bias)
    except (TypeError, ValueError):
        return None


def _matmul(rank: int) -> Callable[..., Tensor | None]:
    return lambda *args, **options: (
        None if options or len(args) != 2 else _product(*args, rank=rank)
    )


def _addmm(rank: int) -> Callable[..., Tensor | None]:
    def replacement(*args: Any, **options: Any) -> Tensor | None:
        return None if options or len(args) != 3 else _product(*args[1:], args[0], rank=rank)

    return replacement


def _linear(input: Any, weight: Any, bias: Any = None, out: Any = None) -> Tensor | None:
    return _product(input, weight, bias, turn=True) if out is None else None


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    F.pad: _pad,
    F.linear: _linear,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul(0)),
    **dict.fromkeys([torch.mm, Tensor.mm], _matmul(2)),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _matmul(3)),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm(2)),
    **dict.fromkeys([torch.baddbmm, Tensor.baddbmm], _addmm(3)),
}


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
    """A `with` scope in which this thread's pads and misaligned products run on our kernels.

    It takes only the calls that get faster. Modules that make them are covered, as is the backward
    pass.
    """
    return _Takeover()
