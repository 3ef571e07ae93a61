"""What the operands of a product must agree on. Each refusal shows both of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxtile.arguments import check_strided
from voxtile.dtypes import FLOATS
from voxtile.gemm.portable import result_dtype
from voxtile.gemm.routes import LONGEST_SUM
from voxtile.runtime.device import product_dtype

Shape = Sequence[int]


def _shown(name: str, tensor: Tensor, shape: Shape | None = None) -> str:
    sizes = tuple(tensor.shape if shape is None else shape)
    return f"{name} is {sizes} {tensor.dtype} on {tensor.device}"


def _both(fault: str, *operands: tuple[Any, ...]) -> str:
    return f"{fault}: {' and '.join(_shown(*operand) for operand in operands)}"


def is_relu(activation: Any) -> bool:
    if activation is not None and activation != "relu":
        raise ValueError(f'activation must be None or "relu", got {activation!r}')
    return activation is not None


def as_multiplied(*tensors: Any) -> tuple[Any, ...]:
    """As they enter a product, which under autocast is in another dtype."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(
        t.to(product_dtype(t)) if isinstance(t, Tensor) and t.dtype in FLOATS else t
        for t in tensors
    )


def check_alike(
    name: str, tensor: Tensor, other_name: str, other: Tensor, dtype: torch.dtype
) -> None:
    if other.dtype != dtype:
        raise TypeError(_both(f"{other_name} must be {dtype}", (name, tensor), (other_name, other)))
    if other.device != tensor.device:
        raise ValueError(_both("the devices differ", (name, tensor), (other_name, other)))


def product_shape(
    name: str, a: Tensor, other_name: str, b: Tensor, shape: Shape | None = None
) -> tuple[int, ...]:
    """Of a @ b, where `a` may stand for a tensor of `shape`. A vector's axis is left out."""
    check_strided(name, a)
    check_strided(other_name, b)
    shape = a.shape if shape is None else shape
    operands, other = ((name, a, shape), (other_name, b)), b.shape
    if a.dtype not in FLOATS and a.dtype != torch.int8:
        kinds = "float16, bfloat16, float32, float64 or int8"
        raise TypeError(_both(f"products take {kinds}", *operands))
    check_alike(name, a, other_name, b, a.dtype)
    if not (len(shape) and len(other)):
        raise ValueError(_both("each operand needs an axis", *operands))
    if shape[-1] != other[-2 if len(other) > 1 else 0]:
        raise ValueError(_both("the inner sizes differ", *operands))
    if a.dtype == torch.int8 and shape[-1] > LONGEST_SUM:
        raise ValueError(_both(f"int32 holds the sums of only {LONGEST_SUM} products", *operands))
    if len(other) <= 2:
        return *shape[:-1], *other[1:]
    rank = max(len(shape), len(other))
    batch = []
    for back in range(rank, 2, -1):
        mine, theirs = (s[-back] if len(s) >= back else 1 for s in (shape, other))
        if mine != theirs and mine != 1 and theirs != 1:
            raise ValueError(_both("the batches do not broadcast", *operands))
        batch.append(theirs if mine == 1 else mine)
    return *batch, *shape[-2:-1], other[-1]


def check_addend(name: str, tensor: Tensor, a_name: str, a: Tensor, shape: Shape) -> None:
    """That it can be added to a product of `a` that has this shape."""
    check_strided(name, tensor)
    check_alike(a_name, a, name, tensor, result_dtype(a.dtype))
    own = tensor.shape
    fits = len(own) <= len(shape)
    for back in range(1, len(own) + 1):
        fits = fits and (own[-back] == shape[-back] or own[-back] == 1)
    if not fits:
        raise ValueError(
            _both(f"{name} does not broadcast", (name, tensor), ("the product", a, shape))
        )
