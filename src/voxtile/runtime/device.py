"""What a device can do. Nothing here imports Triton or starts CUDA at import time."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    """The facts that tile choices depend on."""

    architecture: str  # "sm_90", "gfx942"
    shared_memory: int  # bytes that one program may use
    multiprocessors: int

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def is_hopper(self) -> bool:
        return self.architecture == "sm_90"


@cache
def kernel_chip(device: torch.device) -> Chip | None:
    """The chip that runs Triton kernels for `device`, or None where the portable path serves it."""
    if device.type != "cuda" or find_spec("triton") is None:
        return None
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = facts.gcnArchName.split(":")[0]
        return Chip(name, facts.shared_memory_per_block, facts.multi_processor_count)
    if facts.major < 8:  # Triton supports compute capability 8.0 and later
        return None
    name = f"sm_{facts.major}{facts.minor}"
    return Chip(name, facts.shared_memory_per_block_optin, facts.multi_processor_count)


@cache
def kernels(name: str) -> ModuleType:
    """A module of voxtile's that imports Triton or Numba, and so waits until it is needed."""
    return import_module(f"voxtile.{name}")


def current_stream(gpu: int) -> int:
    """The handle of the current stream on the GPU with this index. -1 is any other device."""
    return 0 if gpu < 0 else torch._C._cuda_getCurrentRawStream(gpu)


def tf32_allowed() -> bool:
    """Whether the user lets float32 products round their operands to TF32."""
    # This getter also reflects allow_tf32 and set_float32_matmul_precision.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def precision(chip: Chip, dtype: torch.dtype) -> str:
    """How operands enter a product. "split" gives float32 accuracy from narrower parts."""
    if dtype != torch.float32 or chip.is_amd:
        return "ieee"
    return "tf32" if tf32_allowed() else "split"


def product_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which `tensor` enters a product: autocast's where that is on, else its own."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # which takes ten times as long
    if torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return tensor.dtype
