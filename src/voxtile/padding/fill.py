"""Fill values: checked against the dtype, and turned into the bits that padding moves."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from voxtile.dtypes import PACKED_FLOAT4, WORDS

Number = bool | int | float | complex


def _integer(value: Number, least: int, most: int, dtype: torch.dtype) -> int:
    if isinstance(value, complex) or not least <= value <= most or value != int(value):
        raise ValueError(f"value {value!r} is not an integer in {least}..{most}, as {dtype} needs")
    return int(value)


def _element(value: Number, dtype: torch.dtype) -> Tensor:
    if dtype == PACKED_FLOAT4:
        both_halves = 0x11 * _integer(value, 0, 15, dtype)
        return torch.tensor(both_halves, dtype=torch.uint8, device="cpu").view(dtype)
    if dtype == torch.bool:
        value = _integer(value, 0, 1, dtype)
    elif not (dtype.is_floating_point or dtype.is_complex):
        value = _integer(value, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)
    elif isinstance(value, complex) and not dtype.is_complex:
        raise ValueError(f"value {value!r} is complex, and {dtype} is not")
    else:
        parts, limits = (value.real, value.imag), torch.finfo(dtype)
        # A format without infinities would store NaN or its largest number instead.
        holds_infinity = dtype.itemsize > 1 or dtype == torch.float8_e5m2
        for part in parts[: 1 + dtype.is_complex]:
            outside = part > limits.max or part < min(limits.min, 0)
            if outside and not (holds_infinity and abs(part) == math.inf):
                raise ValueError(f"value {value!r} lies outside the range of {dtype}")
        value = complex(value) if dtype.is_complex else float(value.real)
    return torch.tensor(value, dtype=dtype, device="cpu")


@lru_cache(maxsize=256)
def _bits(value: Number, dtype: torch.dtype, _spelling: object) -> int:
    # Tracers and transforms must not see these tensors.
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        element = _element(value, dtype)
        return int(element.view(WORDS[dtype.itemsize]).item()) if dtype.itemsize in WORDS else 0


def fill_bits(value: Number, dtype: torch.dtype) -> int:
    """The value's bits as a signed integer, or 0 for complex128, which has too many."""
    return _bits(value, dtype, type(value) is int or repr(value))  # as keys, 0.0 equals -0.0


def fill_tensor(value: Tensor, x: Tensor) -> Tensor:
    """`value` in the dtype of `x`, without reading it."""
    if value.ndim != 0:
        raise ValueError(f"value must be a number or a 0-d tensor, got shape {tuple(value.shape)}")
    if value.device != x.device and not value.is_cpu:
        raise ValueError(f"value is on {value.device}, but x is on {x.device}")
    if value.dtype == x.dtype:
        return value.to(x.device)
    if x.dtype == PACKED_FLOAT4 and value.dtype == torch.uint8:
        return ((value.to(x.device) & 15) * 0x11).view(x.dtype)
    rounds = x.dtype != PACKED_FLOAT4 and (x.is_floating_point() or x.is_complex())
    if not (rounds and torch.can_cast(value.dtype, x.dtype)):
        raise TypeError(f"value must be a {x.dtype} tensor, as x is, got {value.dtype}")
    return value.to(x.device, x.dtype)
