"""Products in PyTorch's own operators."""

from functools import cache, reduce

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue

EXACT_INT8_DEPTH = 1024  # float32 holds every sum of this many int8 products
CPU_CHUNK = 2**19  # elements of an intermediate that stays in cache


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype == torch.int8 else dtype


@cache
def _cpu_lacks(dtype: torch.dtype) -> bool:
    """Without instructions for a half type, PyTorch's product is many times slower than float32."""
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
    if name is None:
        return False
    available = torch.backends.mkldnn.is_available()
    return not (available and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    pieces = zip(a.split(EXACT_INT8_DEPTH, -1), b.split(EXACT_INT8_DEPTH, -2), strict=True)
    with torch._C._DisableAutocast():
        sums = ((left.float() @ right.float()).int() for left, right in pieces)
        total: Tensor = reduce(Tensor.add_, sums)
    return total


def product(a: Tensor, b: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """The operands have two or more axes, and `bias` broadcasts to their product."""
    dtype = a.dtype
    if dtype == torch.int8:
        return Epilogue(bias, relu=relu).apply(_integer_product(a, b)).contiguous()
    if torch._C._is_any_autocast_enabled():  # a backward pass may find it on
        with torch._C._DisableAutocast():
            return product(a, b, bias, relu)
    if a.is_cpu and _cpu_lacks(dtype):
        return product(a.float(), b.float(), bias if bias is None else bias.float(), relu).to(dtype)
    if bias is None:
        out = torch.matmul(a, b)
    elif a.ndim == b.ndim == 2:
        out = torch.addmm(bias, a, b)
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, a.shape[-2], b.shape[-1])
        flat = (
            t.expand(*batch, *sizes).reshape(batch.numel(), *sizes)
            for t, sizes in ((bias, shape[-2:]), (a, a.shape[-2:]), (b, b.shape[-2:]))
        )
        out = torch.ops.aten._unsafe_view.default(torch.baddbmm(*flat), shape)
    return (out.relu_() if relu else out).contiguous()


def unrounded_product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices, in float32 or wider. No part of a long sum is rounded to less."""
    wide = torch.promote_types(a.dtype, torch.float32)
    with torch._C._DisableAutocast():
        if a.is_cuda and a.dtype != wide and a.numel():
            return torch.mm(a, b, out_dtype=wide)
        return a.to(wide) @ b.to(wide)


def added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if first is None or second is None else first + second


def chain(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    last: Tensor | None,
    relu: bool,
) -> Tensor:
    """relu(a @ b0 + first + second) @ b1 + last."""
    return product(product(a, b0, added(first, second), relu), b1, last, False)


def chain_in_chunks(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    last: Tensor | None,
    relu: bool,
) -> Tensor:
    """`chain` for a CPU, a few rows at a time."""
    rows, batch = a.shape[-2], torch.broadcast_shapes(a.shape[:-2], b0.shape[:-2])
    size = max(CPU_CHUNK // max(batch.numel() * b0.shape[-1], 1), 1024)
    if rows <= size:
        return chain(a, b0, b1, first, second, last, relu)
    out = a.new_empty(*torch.broadcast_shapes(batch, b1.shape[:-2]), rows, b1.shape[-1])
    for top in range(0, rows, size):
        band = ..., slice(top, top + size), slice(None)
        of_first, of_second, of_last = (
            t if t is None or t.ndim < 2 or t.shape[-2] == 1 else t[band]
            for t in (first, second, last)
        )
        out[band] = chain(a[band], b0, b1, of_first, of_second, of_last, relu)
    return out
