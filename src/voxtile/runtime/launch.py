"""Launch Triton kernels on their tensors' device and current stream, at a low host cost."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from voxtile.runtime import disk_cache

Argument = torch.Tensor | int | float | None
Sizes = int | tuple["Sizes", ...]


def _stand_in(sizes: Sizes, long: bool) -> Any:
    """`sizes` with each integer replaced by one that Triton finds nothing special about."""
    if not isinstance(sizes, tuple):
        return 2**32 + 3 if long else 3
    parts = [_stand_in(part, long) for part in sizes]
    return type(sizes)(*parts) if hasattr(sizes, "_fields") else tuple(parts)


def _unnamed(sizes: Sizes) -> Sizes:
    """Triton's launcher reads plain tuples five times as fast as named ones."""
    return tuple(map(_unnamed, sizes)) if isinstance(sizes, tuple) else sizes


def _unpacker(parameters: Iterable[inspect.Parameter]) -> Callable[..., tuple[Any, Any]]:
    """A function from a launch's arguments to their key, and to what the driver takes.

    With the constants, the key holds all that Triton's NVIDIA backend specialises on. The function
    is written out for each kernel, since a loop over the arguments takes twice as long.
    """
    given = [p for p in parameters if p.annotation not in (tl.constexpr, tl.tuple)]
    names, pointers = [p.name for p in given], [p.name for p in given if p.annotation is tl.tensor]
    source = f"""def unpack({", ".join(names)}):
    _kinds = {names[0]}.get_device(), {"".join(f"{p} is None or {p}.dtype, " for p in pointers)}
    {"; ".join(f"{p} = 0 if {p} is None else {p}.data_ptr()" for p in pointers)}
    if ({" | ".join(pointers)}) & 15:
        _kinds += {"".join(f"{p} & 15 == 0, " for p in pointers)}
    return _kinds, ({", ".join(names)},)"""
    scope: dict[str, Any] = {}
    exec(source, scope)
    return scope["unpack"]  # type: ignore[no-any-return]


class Kernel:
    """Decorator that makes a Triton kernel callable as `kernel(programs, *arguments, **constants)`.

    The first argument is a tensor, and names the device. Integer arguments are annotated
    `tl.int32` or `tl.int64` and are never specialised on, so no size can cause a compile.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
        self.name = function.__name__
        self.jit = triton.jit(function, do_not_specialize=sizes)
        self.unpack = _unpacker(parameters)
        self.constant_names = [p.name for p in parameters if p.annotation is tl.constexpr]
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self._bound_binaries: dict[tuple[Any, ...], dict[Any, Any]] = {}

    def __call__(self, programs: int, /, *arguments: Argument, **constants: Any) -> None:
        key = tuple(constants.items())
        variant = self._variants.get(key) or self._variants.setdefault(
            key, Variant(self, (), constants, {})
        )
        variant.launch(programs, arguments)

    def bind(self, *sizes: Sizes, **constants: Any) -> "Variant":
        """The kernel with its last arguments fixed, for a caller that caches its plans.

        `sizes` are nested tuples of integers, which are int64 if the constant LONG is true and
        else int32. They are never specialised on, but each nesting is a binary of its own.
        """
        key = tuple(constants.items()), _stand_in(sizes, False)
        return Variant(self, sizes, constants, self._bound_binaries.setdefault(key, {}))


class Variant:
    def __init__(
        self,
        kernel: Kernel,
        sizes: tuple[Sizes, ...],
        constants: dict[str, Any],
        binaries: dict[Any, Any],
    ) -> None:
        self.kernel, self.sizes, self.constants, self.binaries = kernel, sizes, constants, binaries
        self.siblings: list[Variant] = []  # for other sizes. They compile with this one
        self._tail = *map(_unnamed, sizes), *(constants[name] for name in kernel.constant_names)

    def compile(self, arguments: tuple[Argument, ...]) -> Any:
        """The binary for these arguments, from Triton's caches if it is there."""
        for sibling in self.siblings:
            sibling._compile(arguments)
        return self._compile(arguments)

    def _compile(self, arguments: tuple[Argument, ...]) -> Any:
        # Triton 3.9 warns unless it is told, and 3.10 no longer fuses by default.
        constants = {"enable_fp_fusion": True} | self.constants
        # `do_not_specialize` does not reach into tuples.
        sizes = (_stand_in(part, constants["LONG"]) for part in self.sizes)
        with disk_cache.naming_faults():
            if triton.runtime.driver.active.get_current_target().backend != "cuda":
                constants.pop("maxnreg", None)
            binary = self.kernel.jit.warmup(*arguments, *sizes, grid=(1,), **constants)
            disk_cache.check_whole(binary.kernel)
        return binary

    def launch(self, programs: int, arguments: tuple[Any, ...]) -> None:
        if programs == 0:
            return
        key, values = self.kernel.unpack(*arguments)
        device = key[0]
        if device < 0:  # the interpreter
            self.kernel.jit[(programs,)](*arguments, *self.sizes, **self.constants)
            return
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return self.launch(programs, arguments)

        known = self.binaries.get(key)
        if known is None:
            binary = self.compile(arguments)
            with disk_cache.naming_faults():  # `run` builds the launcher and loads the function
                # Triton unloads the function with its binary, which a racing compile may evict.
                known = binary.run, binary.function, binary.packed_metadata, binary
            # The AMD backend also specialises on buffer sizes, so there Triton keeps choosing.
            if not torch.version.hip:
                self.binaries[key] = known
        run, function, metadata, _ = known
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(programs, 1, 1, stream, function, metadata, None, None, None, *values, *self._tail)
