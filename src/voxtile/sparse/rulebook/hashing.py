"""An ordered hash table of int64 keys with 32-bit values, as Triton helpers.

A key takes the first slot on its path that holds no larger key, and pushes a smaller one onward.
So insertion needs only a maskable atomic maximum, the layout does not depend on timing, and a
search for an absent key ends at the first smaller one. Empty slots hold -1.
"""

import triton
import triton.language as tl

# Keys that differ only in their lowest two bits start in adjacent slots, so that neighbours along
# the last axis share a cache line. Paths advance by that many slots.
RUN = tl.constexpr(4)
# A search loop lasts as long as its slowest lane, so programs are one warp with few lanes.
LANES = 128


def sizes(keys: int, slots_per_key: int) -> tuple[int, int]:
    """The slots, odd so that every path visits them all, and the table's int64 elements."""
    slots = max(keys * slots_per_key, 32) - 1
    return slots, slots + (slots + 1) // 2


@triton.jit
def values(table: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """They follow the keys in one buffer. Unsigned, its initial -1 loses to any in a minimum."""
    return (table + slots).to(tl.pointer_type(tl.uint32))


@triton.jit
def _advance(slot: tl.tensor, step: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return tl.where(slot >= slots - step, slot - (slots - step), slot + step)


@triton.jit
def _first_slot(key: tl.tensor, slots: tl.tensor) -> tl.tensor:
    mixed = (key >> 2) * 0x2545F4914F6CDD1D
    folded = (mixed ^ (mixed >> 32)).to(tl.uint32) * 0x61C88647
    start = tl.umulhi(folded, tl.full(key.shape, slots, tl.uint32)).to(tl.int32)
    return _advance(start, (key & (RUN - 1)).to(tl.int32), slots)


@triton.jit
def insert(table: tl.tensor, slots: tl.tensor, key: tl.tensor, active: tl.tensor) -> None:
    slot = _first_slot(key, slots)
    while tl.max(active.to(tl.int32)) > 0:
        held = tl.atomic_max(table + slot, key, active, sem="relaxed")
        active = active & (held >= 0) & (held != key)
        key = tl.minimum(held, key)
        slot = _advance(slot, RUN, slots)


@triton.jit
def find(table: tl.tensor, slots: tl.tensor, key: tl.tensor, active: tl.tensor) -> tl.tensor:
    """The slot that holds each key, or -1."""
    slot = _first_slot(key, slots)
    found = tl.full(key.shape, -1, tl.int32)
    while tl.max(active.to(tl.int32)) > 0:
        held = tl.load(table + slot, active, other=-1)
        found = tl.where(active & (held == key), slot, found)
        active = active & (held > key)
        slot = _advance(slot, RUN, slots)
    return found


@triton.jit
def value_at(table: tl.tensor, slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Each slot's value. Slot -1 gives -1."""
    return tl.where(slot >= 0, tl.load(values(table, slots) + slot, slot >= 0).to(tl.int32), -1)


@triton.jit
def value_of(table: tl.tensor, slots: tl.tensor, key: tl.tensor, active: tl.tensor) -> tl.tensor:
    """Each key's value, or -1."""
    return value_at(table, slots, find(table, slots, key, active))
