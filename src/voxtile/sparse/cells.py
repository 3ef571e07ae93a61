"""A point's cell in kernels. Its division is exactly rounded, as on the CPU."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from voxtile.sparse.lattice import Lattice

LOW, SIZE, CELLS, FIELDS = map(tl.constexpr, range(4))


@lru_cache(maxsize=64)
def on_device(lattice: Lattice, device: torch.device) -> Tensor:
    """float64 [axes, FIELDS]."""
    return torch.tensor(list(zip(*lattice, strict=True)), dtype=torch.float64).to(device)


@triton.jit
def position(
    cloud: tl.tensor, point: tl.tensor, used: tl.tensor, AXIS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """In float32 or wider."""
    value = tl.load(cloud + point.to(tl.int64) * WIDTH + AXIS, used, other=0)
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def cell(position: tl.tensor, low: tl.tensor, size: tl.tensor) -> tl.tensor:
    """-1 below `low` and for NaN. Far above it, a number past the size of any axis."""
    if position.dtype == tl.float64:
        quotient = (position - low) / size
    else:
        quotient = tl.div_rn(position - low.to(tl.float32), size.to(tl.float32))
    return tl.where(quotient >= 0, tl.minimum(quotient, 1.5 * 2**30), -1).to(tl.int32)
