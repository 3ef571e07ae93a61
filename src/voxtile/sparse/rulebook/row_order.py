"""An order of rows in which those that share a tile also share most of their occupied taps.

A tile pays for every tap that any of its rows uses. A row's key holds first the sides of the
kernel that its taps touch (their bounding box), then the taps inside that box. Keys are ranked as
Gray codes, so adjacent groups differ in one bit. On the benchmark scenes, tiles of 128 rows then do
1.2 to 1.7 times the needed work; with plain tap masks it is 1.3 to 2.2.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from voxtile.runtime.indexing import ceil_div
from voxtile.runtime.launch import Kernel
from voxtile.sparse.geometry import Geometry

# With fewer rows, a key's upper half fills tiles about as well, and sorts in half the passes.
WHOLE_KEY_ROWS = 2**17
KEY_ROWS = 256


@Kernel
def order_keys(
    masks: tl.tensor,
    sides: tl.tensor,
    capacity: tl.int32,
    keys: tl.tensor,
    upper_halves: tl.tensor,
    SIDES: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = (TAPS + 31) // 32
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    used = row < capacity
    box = tl.zeros((ROWS,), tl.int32)
    words = masks + row
    for word in range(WORDS):
        mask = tl.load(words, used, other=0)
        words += capacity
        for side in tl.static_range(SIDES):
            box |= ((mask & tl.load(sides + word * SIDES + side)) != 0).to(tl.int32) << side

    key = box << (32 - SIDES)
    place = tl.full((ROWS,), 1 << (31 - SIDES), tl.int32)  # the next tap's bit, while any are left
    words = masks + row
    for word in range(WORDS):
        mask = tl.load(words, used, other=0)
        words += capacity
        off_centre, outside = 0, tl.zeros((ROWS,), tl.int32)
        for side in tl.static_range(SIDES):
            taps = tl.load(sides + word * SIDES + side)
            off_centre |= taps
            outside |= tl.where((box >> side & 1) == 0, taps, 0)
        inside = off_centre & ~outside
        for bit in tl.static_range(min(TAPS, 32)):
            key |= place * ((mask & inside) >> bit & 1)
            place >>= inside >> bit & 1

    rank = key.to(tl.uint32)
    for power in tl.static_range(5):
        rank ^= rank >> (1 << power)
    tl.store(keys + row, rank.to(tl.int32), used)
    tl.store(upper_halves + row, (rank >> 16).to(tl.int16), used)


@cache
def _sides(geometry: Geometry, device: torch.device) -> Tensor:
    """Masks of the taps before and after the middle of each axis: int32 [words, 2 * axes]."""
    offsets = (2 * torch.tensor(geometry.tap_indices()) + 1 - torch.tensor(geometry.kernel)).flip(1)
    on_side = torch.stack([offsets < 0, offsets > 0], dim=2).flatten(1).long()
    bits = on_side << torch.arange(geometry.taps)[:, None] % 32
    return torch.stack([word.sum(0) for word in bits.split(32)]).int().to(device)


def sort_rows(masks: Tensor, geometry: Geometry) -> Tensor:
    capacity, sides = masks.shape[1], _sides(geometry, masks.device)
    keys, upper_halves = masks.new_empty(capacity), masks.new_empty(capacity, dtype=torch.int16)
    order_keys(
        ceil_div(capacity, KEY_ROWS),
        *(masks, sides, capacity, keys, upper_halves),
        SIDES=sides.shape[1],
        TAPS=geometry.taps,
        ROWS=KEY_ROWS,
    )
    return torch.argsort(upper_halves if capacity < WHOLE_KEY_ROWS else keys, stable=True)
