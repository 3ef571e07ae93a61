"""Numba functions that run on PyTorch's threads and, like Triton's, take tensors as pointers.

A kernel's arguments are a named tuple, its job. Each thread calls the kernel once, on a block of
int64: two counters, the job's values, and what each further thread adds to them.
"""

import zlib
from array import array
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numba
import torch
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from voxtile.runtime.cpu import openmp_entry
from voxtile.runtime.indexing import round_up

# A job's fields are these, or `int`. They take a tensor, `Scratch` or None.
Floats = Annotated[Any, types.CPointer(types.float32)]
Doubles = Annotated[Any, types.CPointer(types.float64)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]
Words = Annotated[Any, types.CPointer(types.uint64)]

_TASKS, _THREADS, _VALUES = range(3)
_CACHE_LINE = 64
_LEAST_SHARED = 2**22  # multiplications that repay waking the other threads
MOVE, SEARCH = 32, 256  # multiplications that take as long as one of these

FEATURES: str = cpu_target.target_context.codegen().magic_tuple()[2]  # that Numba compiles for
# Numba's cache notices edits to a kernel's own file alone, so a kernel's name stands for the rest.
_SOURCES = sorted(Path(__file__).parents[1].rglob("cpu_*.py"))
_STAMP = zlib.crc32(b"".join([FEATURES.encode(), *map(Path.read_bytes, _SOURCES)]))

# For what kernels call. Python's error model would check each division.
helper = numba.njit(
    error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class Scratch(NamedTuple):
    """Memory that each thread has to itself."""

    elements: int
    item_size: int = 4


def _count_up(builder: Any, block: Any, counter: int) -> Any:
    long = block.type.pointee
    return builder.atomic_rmw("add", builder.gep(block, [long(counter)]), long(1), "monotonic")


@intrinsic
def next_task(_: Any, block: Any) -> Any:
    """The lowest number that no thread has taken."""
    return types.int64(block), lambda _, builder, __, v: _count_up(builder, v[0], _TASKS)


@intrinsic
def own_job(_: Any, block: Any, named_tuple: Any) -> Any:
    """The job with this thread's scratch memory. A thread asks once."""
    fields = named_tuple.instance_class.__annotations__.values()
    kinds = [types.int64 if field is int else field.__metadata__[0] for field in fields]
    job = types.BaseTuple.from_types(kinds, named_tuple.instance_class)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        block, values = arguments[0], []
        thread = _count_up(builder, block, _THREADS)
        for place, kind in enumerate(kinds, _VALUES):
            addresses = (builder.gep(block, [thread.type(p)]) for p in (place, place + len(kinds)))
            first, step = map(builder.load, addresses)
            value = builder.add(first, builder.mul(thread, step))
            if kind != types.int64:
                value = builder.inttoptr(value, context.get_value_type(kind))
            values.append(value)
        return context.make_tuple(builder, job, values)

    return job(block, named_tuple), emit


@intrinsic
def after(_: Any, pointer: Any, elements: Any) -> Any:
    return pointer(pointer, types.intp), lambda _, builder, __, v: builder.gep(v[0], v[1:])


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *values, 1)

    return types.void(target, source, types.intp), emit


@intrinsic
def is_given(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda _, builder, __, v: cgutils.is_not_null(builder, v[0])


class CpuKernel:
    """Compiled at its first launch."""

    def __init__(self, function: Callable[[Longs], None]) -> None:
        function.__qualname__ += f"_{_STAMP:08x}"
        self.function = function

    @cached_property
    def _compiled(self) -> Any:
        signature = types.void(types.CPointer(types.int64))
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(self.function)
        except Exception:  # the cache is damaged or has no folder. Any other fault comes again
            return numba.cfunc(signature, error_model="numpy")(self.function)

    def launch(self, job: tuple[Any, ...], multiplications: int = 0) -> None:
        # OpenMP ends the threads that a smaller team leaves out, so it is all of them or one.
        threads = torch.get_num_threads() if multiplications >= _LEAST_SHARED else 1
        values = [v.data_ptr() if isinstance(v, Tensor) else v or 0 for v in job]
        starts, size = {}, 0
        for place, value in enumerate(values):
            if isinstance(value, Scratch):
                starts[place] = size
                size += round_up(value.elements * value.item_size, _CACHE_LINE)
        scratch = torch.empty(threads, size, dtype=torch.uint8, device="cpu")
        steps, address = [0] * len(values), scratch.data_ptr()
        for place, start in starts.items():
            values[place], steps[place] = address + start, size
        block = array("q", [0, 0, *values, *steps])
        openmp_entry()(self._compiled.address, block.buffer_info()[0], threads, 0)
