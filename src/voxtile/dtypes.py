"""Which dtypes kernels take as they are, and how the others' bits are moved."""

import torch

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
PACKED_FLOAT4 = torch.float4_e2m1fn_x2
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
# Every device of PyTorch's and of Triton's can copy and compare these.
COMMON = {*FLOATS, torch.uint8, *WORDS.values()}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values are summed."""
    if dtype.is_floating_point and dtype.itemsize <= 4:
        return torch.float32
    return torch.complex128 if dtype.is_complex else torch.float64
