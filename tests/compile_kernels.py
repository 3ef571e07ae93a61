"""Compile every kernel for a chip that is not there, and print what each needs, as JSON.

python tests/compile_kernels.py sm_90
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import voxtile as vt
from voxtile.runtime import device
from voxtile.runtime.launch import Variant

CHIPS = {
    "sm_80": device.Chip("sm_80", 166912, 108),
    "sm_90": device.Chip("sm_90", 232448, 132),
    "sm_120": device.Chip("sm_120", 101376, 170),
    "gfx942": device.Chip("gfx942", 65536, 304),
    "small": device.Chip("sm_86", 49152, 20),
}
WIDTHS = [(4, 32), (16, 16), (64, 64), (96, 96), (128, 64), (128, 128), (256, 256), (1024, 1024)]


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

    def launch(variant, programs, arguments):
        compiled.append((variant.kernel.name, variant.constants, variant.compile(arguments)))

    triton.runtime.driver.set_active(_Driver(chip))
    device.kernel_chip = lambda _: chip
    Variant.launch = launch
    return compiled


def train(x, outputs, kernel=3, **fused):
    weight = x.features.new_zeros(outputs, *[kernel] * len(x.shape), x.features.shape[1])
    out = vt.submanifold_conv(x, weight.requires_grad_(), **fused).features
    out.backward(out.detach())


def sites(rows, axes, index=torch.int32):
    coords = torch.zeros(rows, 1 + axes, dtype=index)
    return vt.SparseTensor(torch.zeros(rows, 16).requires_grad_(), coords, (9,) * axes, 1)


def exercise(rows, widths):
    """No kernel runs, so only the shapes of these calls mean anything."""
    x = sites(rows, 3)
    for dtype in torch.float16, torch.float32:
        for inputs, outputs in widths:
            train(x.with_features(torch.zeros(rows, inputs, dtype=dtype).requires_grad_()), outputs)
    channel, half = torch.zeros(16), x.to(torch.bfloat16)
    train(half, 16, 5, bias=channel, scale=channel, shift=channel, residual=x.features, relu=True)
    train(sites(rows, 4, torch.int64), 16, 1)
    vt.sparse_conv(x, torch.zeros(16, 3, 3, 3, 16), stride=2)


def exercise_dense(frames, side):
    """Video in both layouts, short rows and a small matrix; then ReLU on three kinds of view."""
    modes = "circular", "reflect", "replicate"
    video = torch.empty(1, 64, frames, side, side + 1, dtype=torch.float16)
    last = video.contiguous(memory_format=torch.channels_last_3d)
    for x, history in (video, None), (last, last), (video.view(1, -1, 2, 2, 2), None):
        out = vt.pad(x.requires_grad_(), (1, 2, 1, 1, 2, 0), modes, history=history)
        out.backward(out.detach())
    for dtype in torch.bool, torch.bfloat16, torch.complex64:
        vt.pad(torch.zeros(frames, 3).to(dtype), (1, 1), value=torch.ones(()).to(dtype))
    vt.pad(torch.empty(3, dtype=torch.uint8), (0, 2**30 + side))
    for x in video, last[:, 8:], video[..., 1:]:
        out = vt.relu(x)
        out.backward(out.detach())
    vt.relu(torch.zeros(frames, dtype=torch.uint8))


if __name__ == "__main__":
    chip = CHIPS[sys.argv[1]]
    compiled = compile_instead_of_launching(chip)
    exercise(200, WIDTHS)
    exercise_dense(5, 64)
    first = {binary.hash for _, _, binary in compiled}
    for rows in 1, 16, 4096, 140_001:
        exercise(rows, WIDTHS[:3])
    for frames, side in (16, 47), (3, 129):
        exercise_dense(frames, side)
    later = {name for name, _, binary in compiled if binary.hash not in first}
    torch.backends.cuda.matmul.allow_tf32 = True
    exercise(200, WIDTHS[-2:-1])
    report = {"recompiled": sorted(later), "spare_memory": {}, "matrix_units": {}}
    for name, constants, binary in compiled:
        spare = chip.shared_memory - binary.metadata.shared
        report["spare_memory"][f"{name} {constants}"] = spare
        if "PRECISION" in constants:
            code = binary.asm["amdgcn" if chip.is_amd else "ptx"]
            report["matrix_units"][f"{name} {constants}"] = "mfma" in code or "mma" in code
    print(json.dumps(report))
