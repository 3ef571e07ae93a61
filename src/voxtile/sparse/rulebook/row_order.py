"""An order of rows in which those that share a tile also share most of their occupied taps.

A tile pays for every tap that any of its rows uses. A row's key holds first the sides of the
kernel that its taps touch (their bounding box), then the taps inside that box. Keys are ranked as
Gray codes, so adjacent groups differ in one bit. On the benchmark scenes, tiles of 128 rows then do
1.2 to 1.7 times the needed work; with plain tap masks it is 1.3 to 2.2.
"""

from functools import cache

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import MAX_AXES, Geometry
from voxtile.sparse.rulebook import sorting
from voxtile.sparse.rulebook.sorting import BITS, BLOCK

# With fewer rows, a key's first digit fills tiles within 3% as well as the whole key.
TWO_DIGIT_ROWS = 160_000
SIDES = tl.constexpr(2 * MAX_AXES)


@Kernel
def order_keys(
    masks: tl.tensor,
    capacity: tl.int32,
    taps: tl.int32,
    sides: tl.tensor,
    side_count: tl.int32,
    previous: tl.tensor,
    has_previous: tl.int32,
    digit: tl.int32,
    scratch: tl.tensor,
) -> None:
    """Sort each block by one digit of the keys. One binary serves every geometry."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    used = row < capacity
    if has_previous:
        row = tl.load(previous + row, used)
    box = tl.zeros((BLOCK,), tl.int32)
    for word in range(tl.cdiv(taps, 32)):
        mask = tl.load(masks + capacity.to(tl.int64) * word + row, used, other=0)
        for side in tl.static_range(SIDES):
            box |= ((mask & tl.load(sides + word * SIDES + side)) != 0).to(tl.int32) << side

    key = box * (BLOCK * BLOCK) >> side_count
    # The next tap's bit, while any are left.
    place = tl.zeros((BLOCK,), tl.int32) + (BLOCK * BLOCK // 2) >> side_count
    for word in range(tl.cdiv(taps, 32)):
        mask = tl.load(masks + capacity.to(tl.int64) * word + row, used, other=0)
        off_centre, outside = 0, tl.zeros((BLOCK,), tl.int32)
        for side in tl.static_range(SIDES):
            on_side = tl.load(sides + word * SIDES + side)
            off_centre |= on_side
            outside |= tl.where((box >> side & 1) == 0, on_side, 0)
        inside = off_centre & ~outside
        mask &= inside
        for bit in range(tl.minimum(taps - 32 * word, 32)):
            key |= place * (mask >> bit & 1)
            place >>= inside >> bit & 1

    for power in tl.static_range(5):
        key ^= key >> (1 << power)
    sorting.sort_block((key >> (1 - digit) * BITS) % BLOCK, used, scratch)


_ORDER = order_keys.bind(num_warps=16)


@cache
def _sides(geometry: Geometry, device: torch.device) -> Tensor:
    """Masks of the taps before and after the middle of each axis: int32 [words, SIDES]."""
    offsets = (2 * torch.tensor(geometry.tap_indices()) + 1 - torch.tensor(geometry.kernel)).flip(1)
    on_side = torch.stack([offsets < 0, offsets > 0], dim=2).flatten(1).long()
    bits = on_side << torch.arange(geometry.taps)[:, None] % 32
    words = torch.stack([word.sum(0) for word in bits.split(32)])
    return F.pad(words, (0, SIDES.value - words.shape[1])).int().to(device)


def sort_rows(masks: Tensor, geometry: Geometry) -> Tensor:
    capacity, sides = masks.shape[1], _sides(geometry, masks.device)
    keyed = masks, capacity, geometry.taps, sides, 2 * len(geometry.kernel)
    scratch, blocks = sorting.new_scratch(masks, capacity)
    order = None
    if capacity >= TWO_DIGIT_ROWS:
        _ORDER.launch(blocks, (*keyed, masks, 0, 1, scratch))
        order = sorting.finish_pass(scratch, capacity, None)
    previous = (masks, 0) if order is None else (order, 1)
    _ORDER.launch(blocks, (*keyed, *previous, 0, scratch))
    return sorting.finish_pass(scratch, capacity, order)
