"""Launch Triton kernels on their tensors' device and current stream, at a low host cost."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

Argument = torch.Tensor | int | None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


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
        self._constant_names = [p.name for p in parameters if p.annotation is tl.constexpr]
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __call__(
        self, programs: int, first: torch.Tensor, /, *rest: Argument, **constants: Any
    ) -> None:
        if programs == 0:
            return
        device = first.get_device()
        if device < 0:  # the interpreter
            self.jit[(programs,)](first, *rest, **constants)
        elif device == torch.cuda.current_device():
            self._launch(device, programs, (first, *rest), constants)
        else:
            with torch.cuda.device(device):
                self._launch(device, programs, (first, *rest), constants)

    def _launch(
        self, device: int, programs: int, arguments: tuple[Argument, ...], constants: dict[str, Any]
    ) -> None:
        # The key holds all that Triton's NVIDIA backend specialises on.
        traits: list[Any] = [device, *constants.items()]
        values: list[int | None] = []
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
            compiled = self.jit[(programs,)](*arguments, **constants)
            # The AMD backend also specialises on buffer sizes, so there Triton keeps dispatching.
            if not torch.version.hip:
                self._compiled[key] = compiled, [constants[name] for name in self._constant_names]
            return
        compiled, constant_values = known
        stream = torch._C._cuda_getCurrentRawStream(device)
        target = stream, compiled.function, compiled.packed_metadata
        no_hooks = None, None, None
        compiled.run(programs, 1, 1, *target, *no_hooks, *values, *constant_values)
