"""Compile kernels for a chip that is not there. Needs a process that does not interpret them."""

import torch
import triton
from triton.backends.compiler import GPUTarget

from voxtile.runtime import device
from voxtile.runtime.launch import Kernel

CHIPS = {
    "sm_80": device.Chip("sm_80", 166912, 108),
    "sm_90": device.Chip("sm_90", 232448, 132),
    "sm_120": device.Chip("sm_120", 101376, 170),
    "gfx942": device.Chip("gfx942", 65536, 304),
    "small": device.Chip("sm_86", 49152, 20),
}


class _Driver:
    def __init__(self, chip):
        if chip.is_amd:
            self.target = GPUTarget("hip", chip.architecture, 64)
        else:
            self.target = GPUTarget("cuda", int(chip.architecture[3:]), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")


def compile_instead_of_launching(chip):
    """Returns the list to which each launch from now on adds (name, constants, binary)."""
    compiled = []

    def launch(kernel, programs, *arguments, **constants):
        binary = kernel.jit.warmup(*arguments, grid=(1,), **constants)
        compiled.append((kernel.name, constants, binary))

    triton.runtime.driver.set_active(_Driver(chip))
    device.kernel_chip = lambda _: chip
    Kernel.__call__ = launch
    return compiled
