"""Counting in kernels: the bits of a word, and a prefix sum over all programs of one launch."""

import triton
import triton.language as tl


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """LLVM turns this into one instruction, and unlike an intrinsic it runs on every backend."""
    if words.dtype == tl.int64:
        return _count_bits(words.to(tl.uint32)) + _count_bits((words >> 32).to(tl.uint32))
    else:
        return _count_bits(words.to(tl.uint32))


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def count_before(
    counts: tl.tensor, bases: tl.tensor, ticket: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """For each of this program's counts, the sum of those before it in the program.

    After the launch, `bases[p]` is the sum in all programs before p, and `total` that in all. The
    last program to arrive finds them, so none waits. `ticket` is -1 before and after.
    """
    programs = tl.num_programs(0)
    tl.store(bases + tl.program_id(0), tl.sum(counts))
    tl.debug_barrier()
    if tl.atomic_add(ticket, 1, sem="acq_rel") == programs - 2:
        tl.debug_barrier()
        base = 0
        for first in range(0, programs, BLOCK):
            program = first + tl.arange(0, BLOCK)
            own = tl.load(bases + program, program < programs, other=0, volatile=True)
            tl.store(bases + program, base + tl.cumsum(own, 0) - own, program < programs)
            base += tl.sum(own)
        tl.store(total, base)
        tl.store(ticket, -1)
    return tl.cumsum(counts, 0) - counts
