"""Send each launch to a stand-in for NVIDIA's driver twice: by our launcher, and by Triton's.

python tests/stand_in_driver.py [all]

Ours skips Triton's binder and relies on its private calling convention, which the interpreter
never reaches. This prints, as JSON, the kernels that were compared.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import compile_kernels as offline
import torch
import triton
from triton.backends.nvidia import driver as nvidia

import voxtile as vt
from voxtile.runtime import device
from voxtile.runtime.launch import Variant

CHIP, STREAM = offline.CHIPS["sm_90"], 0x5EA
Word = ctypes.c_int64
Function = ctypes.CFUNCTYPE(ctypes.c_int, *[Word] * 4)


class _Config(ctypes.Structure):
    _fields_ = [("grid_block_and_memory", ctypes.c_uint * 7), ("stream", Word)]


def _write(kind, address, value):
    kind.from_address(address).value = value


class Driver:
    """Every other function of the library only reports success."""

    def __init__(self, folder):
        self.functions, self.parameters, self.launches = [], {}, []
        source = Path(nvidia.__file__).with_name("driver.c").read_text()
        names = {*re.findall(r"\bcu[A-Z]\w+", source), "cuPointerGetAttribute", "cuLaunchKernelEx"}
        names |= {f"{name}_v2" for name in names}
        forward = "int (*to_{0})(); int {0}(long a, long b, long c, long d) "
        forward += "{{ return to_{0} ? to_{0}(a, b, c, d) : 0; }}"
        library = Path(folder, "libcuda.so.1")
        subprocess.run(
            [
                "cc",
                "-std=c11",
                "-shared",
                "-fPIC",
                "-Wl,-soname,libcuda.so.1",
                "-xc",
                "-o",
                library,
                "-",
            ],
            input="\n".join(map(forward.format, names)).encode(),
            check=True,
        )
        self.library = ctypes.CDLL(library)
        for name in names & set(dir(self)):
            self._answer(name, getattr(self, name))
        triton.knobs.nvidia.libcuda_path = folder

    def _answer(self, name, method):
        self.functions.append(Function(lambda *words: method(*words) or 0))
        slot = ctypes.c_void_p.in_dll(self.library, f"to_{name}")
        slot.value = ctypes.cast(self.functions[-1], ctypes.c_void_p).value

    def cuCtxGetCurrent(self, context, *_):
        _write(Word, context, 1)

    def cuDeviceGetAttribute(self, value, *_):
        _write(ctypes.c_int, value, CHIP.shared_memory)

    def cuFuncGetAttribute(self, value, *_):
        _write(ctypes.c_int, value, 1024)

    def cuModuleLoadData(self, module, image, *_):
        _write(Word, module, image)

    def cuModuleGetFunction(self, function, module, *_):
        _write(Word, function, module)

    def cuPointerGetAttribute(self, value, _, pointer, __):
        _write(Word, value, pointer)

    def cuLaunchKernelEx(self, config, function, parameters, _):
        config, sizes = _Config.from_address(config), self.parameters
        addresses = (Word * len(sizes)).from_address(parameters)
        values = list(map(ctypes.string_at, addresses, sizes))
        self.launches.append((list(config.grid_block_and_memory), config.stream, function, values))


class _Device(offline._Driver):
    def __init__(self):
        super().__init__(CHIP)
        self.utils, self.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher

    def get_current_stream(self, device):
        return STREAM


def compare_launches(driver):
    """Returns the list to which each launch from now on adds its kernel's name."""
    compared, launch = [], Variant.launch

    def on_gpu(unpack):
        def moved(*arguments):
            key, values = unpack(*arguments)
            return (0, *key[1:]), values

        return moved

    def twice(variant, programs, arguments):
        kernel, binary = variant.kernel, variant.compile(arguments)
        entry = re.search(r"\.entry \w+\((.*?)\)", binary.asm["ptx"], re.DOTALL)[1]
        driver.parameters = [int(bits) // 8 for bits in re.findall(r"\.param \.\w(\d+)", entry)]
        unpack, kernel.unpack = kernel.unpack, on_gpu(kernel.unpack)
        launch(variant, programs, arguments)
        kernel.unpack = unpack
        constants = (variant.constants[name] for name in kernel.constant_names)
        binary[programs, 1, 1](*arguments, *variant.sizes, *constants)
        if programs:
            ours, theirs = driver.launches
            assert ours == theirs and ours[1] == STREAM, (kernel.name, ours, theirs)
            compared.append(kernel.name)
        driver.launches.clear()
        offline.answer_host_reads(kernel.name, arguments)

    triton.runtime.driver.set_active(_Device())
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: 0, lambda _: STREAM
    device.kernel_chip, Variant.launch = lambda _: CHIP, twice
    return compared


def exercise_each_kind_of_argument():
    """Tuples of both widths, floats, absent tensors, and pointers on and off 16 bytes."""
    values = torch.zeros(64, dtype=torch.float16)
    for view in values, values[1:], values[8:]:
        vt.pad(view, (1, 2))
    vt.pad(torch.empty(3, dtype=torch.uint8), (0, 2**30 + 1))
    with torch.no_grad():
        x = offline.sites(40, 3).to(torch.float16)
        for bias in None, values[:16]:
            vt.submanifold_conv(
                x, values.new_zeros(16, 1, 1, 1, 16), bias, variance=values[:16], mean=values[:16]
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compared = compare_launches(Driver(folder))
        exercise_each_kind_of_argument()
        if sys.argv[1:] == ["all"]:
            offline.exercise_every_kernel(200)
    print(json.dumps(sorted(set(compared))))
