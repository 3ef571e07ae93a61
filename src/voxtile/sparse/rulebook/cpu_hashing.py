"""A hash table for compiled loops. Its slots hold places in a list of int64 keys, or -1."""

import torch
from numba import int64, uint64
from torch import Tensor

from voxtile.runtime.cpu_launch import Ints, Longs, helper
from voxtile.runtime.indexing import power_of_two

# Keys that differ only in their lowest bits start in adjacent slots, so that neighbours along the
# last axis share a cache line. Paths advance by an odd step, and so visit every slot.
RUN_BITS, STEP = 3, 9
SLOTS_PER_KEY = 4  # at least. Fewer mispredict more branches, and many more miss the cache
_ODD = 0x2545F4914F6CDD1D


def new_slots(keys: int) -> Tensor:
    return torch.full((power_of_two(keys * SLOTS_PER_KEY),), -1, dtype=torch.int32, device="cpu")


@helper
def slot_of(key: int, keys: Longs, slots: Ints, size: int) -> int:
    """The slot that holds the key's place, or else the empty one that it would take."""
    mixed = uint64(key >> RUN_BITS) * uint64(_ODD)
    mixed = (mixed ^ mixed >> uint64(32)) * uint64(_ODD)
    slot: int = (int64(mixed >> uint64(32)) + (key & (1 << RUN_BITS) - 1)) & size - 1
    # One branch for both endings, since either is about as likely. So keys[0] must be readable.
    while (slots[slot] >= 0) & (keys[max(slots[slot], 0)] != key):
        slot = (slot + STEP) & size - 1
    return slot
