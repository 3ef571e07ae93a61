"""An order of rows in which those that share a tile also share most of their occupied taps.

A tile pays for every tap that any of its rows uses. A row's key holds first the sides of the
kernel that its taps touch (their bounding box), then the taps inside that box. Keys are ranked as
Gray codes, so adjacent groups differ in one bit. On the benchmark scenes, tiles of 128 rows then do
1.2 to 1.7 times the needed work; with plain tap masks it is 1.3 to 2.2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# With fewer rows, a key's upper half fills tiles about as well, and sorts in half the passes.
WHOLE_KEY_ROWS = 2**17


def side_of_tap(index: int, kernel_size: int) -> int:
    """1 before the middle of an axis, 2 after it, 0 on it."""
    return (2 * index < kernel_size - 1) + 2 * (2 * index > kernel_size - 1)


@triton.jit
def order_key(live: tl.tensor, sides: tl.tensor, AXES: tl.constexpr) -> tl.tensor:
    """Keys from occupied taps [rows, taps] and each tap's sides [1, taps], two bits an axis."""
    touched = tl.where(live, sides, 0)
    box = tl.max(touched & 1, 1)
    for side in tl.static_range(1, 2 * AXES):
        box |= tl.max(touched & (1 << side), 1)
    in_box = (sides != 0) & ((sides & ~box[:, None]) == 0)
    bit = 32 - 2 * AXES - tl.cumsum(in_box.to(tl.int32), 1)
    taps = tl.sum(tl.where(live & in_box & (bit >= 0), 1 << tl.maximum(bit, 0), 0), 1)
    key = (box.to(tl.uint32) << (32 - 2 * AXES)) | taps.to(tl.uint32)
    for power in tl.static_range(5):
        key ^= key >> (1 << power)
    return key.to(tl.int32)


def sort_rows(keys: Tensor) -> Tensor:
    if 0 < len(keys) < WHOLE_KEY_ROWS:
        keys = keys.view(torch.int16)[1::2]
    return torch.argsort(keys, stable=True)
