"""Launch Triton kernels on their tensors' device and current stream, at a low host cost."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

Argument = torch.Tensor | int | tuple[Any, ...] | None


def _stand_in(sizes: Any, long: bool) -> Any:
    """`sizes` with each integer replaced by one that Triton finds nothing special about."""
    if not isinstance(sizes, tuple):
        return 2**32 + 3 if long else 3
    parts = [_stand_in(part, long) for part in sizes]
    return type(sizes)(*parts) if hasattr(sizes, "_fields") else tuple(parts)


class Kernel:
    """Decorator that makes a Triton kernel callable as `kernel(programs, *arguments, **constants)`.

    The first argument is a tensor, and names the device. Integer arguments are annotated
    `tl.int32` or `tl.int64` and are never specialised on, so no size can cause a compile.
    Nor are nested tuples of integers: they are int64 if the constant LONG is true and else int32,
    and the constants must determine their nesting.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
        self.name = function.__name__
        self.jit = triton.jit(function, do_not_specialize=sizes)
        self._constant_names = [p.name for p in parameters if p.annotation is tl.constexpr]
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(
        self, programs: int, first: torch.Tensor, /, *rest: Argument, **constants: Any
    ) -> None:
        if programs == 0:
            return
        device = first.get_device()
        if device < 0:  # the interpreter
            self.jit[(programs,)](first, *rest, **constants)
        elif device == torch._C._cuda_getDevice():
            self._launch(device, programs, (first, *rest), constants)
        else:
            with torch.cuda.device(device):
                self._launch(device, programs, (first, *rest), constants)

    def compile(self, arguments: tuple[Argument, ...], constants: dict[str, Any]) -> Any:
        """The binary for these arguments, from Triton's caches if it is there."""
        # `do_not_specialize` does not reach into tuples.
        typical = [
            _stand_in(argument, constants["LONG"]) if isinstance(argument, tuple) else argument
            for argument in arguments
        ]
        return self.jit.warmup(*typical, grid=(1,), **constants)

    def _launch(
        self, device: int, programs: int, arguments: tuple[Argument, ...], constants: dict[str, Any]
    ) -> None:
        # The key holds all that Triton's NVIDIA backend specialises on.
        traits: list[Any] = [device, *constants.items()]
        values: list[Argument] = []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                address = argument.data_ptr()
                traits += argument.dtype, address % 16 == 0
                values.append(address)
            else:
                traits.append(argument is None)
                values.append(argument)
        key = tuple(traits)
        known = self._compiled.get(key)
        if known is None:
            binary = self.compile(arguments, constants)
            run = binary.run  # loads the binary, which gives it its function
            target = binary.function, binary.packed_metadata, None, None, None  # no hooks
            known = run, target, [constants[name] for name in self._constant_names]
            # The AMD backend also specialises on buffer sizes, so there Triton keeps choosing.
            if not torch.version.hip:
                self._compiled[key] = known
        run, target, constant_values = known
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(programs, 1, 1, stream, *target, *values, *constant_values)
