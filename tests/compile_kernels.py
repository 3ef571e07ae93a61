"""Compile every kernel for a chip that is not there, and print what each needs, as JSON.

python tests/compile_kernels.py sm_90 [sample]

A sample is each kernel once, and each product kernel once for each precision and pipeline.
"""

import json
import re
import sys
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

import voxtile as vt
from voxtile.capturing.bounded import empty_if_overflowed
from voxtile.epilogue import Epilogue
from voxtile.gemm import product, routes
from voxtile.models.blocks import ResidualBlock
from voxtile.runtime import device
from voxtile.runtime.launch import Variant
from voxtile.sparse.conv.gather_kernel import gather_multiply
from voxtile.sparse.conv.operands import weight_view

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


def _kind(variant, arguments):
    constants = variant.constants
    if "PRECISION" not in constants:
        return variant.kernel
    if constants.get("MERGED", 1) > 1:
        return "merged groups", arguments[0].itemsize
    return variant.kernel, arguments[0].itemsize, *map(constants.get, ("PRECISION", "num_stages"))


def answer_host_reads(name, arguments):
    """Of a kernel that never ran: no fault, and some rows."""
    if name == "write_header":
        arguments[0].zero_()[:2] = max(arguments[1], 1)
    if name == "count_runs":
        arguments[2][1:4], arguments[2][5:] = 0, 1
    if name == "enter_rows" and arguments[1] is not None:
        arguments[1].copy_(arguments[0])


def compile_instead_of_launching(chip, is_sample):
    """Returns the list to which each launch from now on adds (name, constants, binary)."""
    compiled, kinds = [], set()

    def launch(variant, programs, arguments):
        for each in variant, *variant.siblings:
            if not (is_sample and _kind(each, arguments) in kinds):
                kinds.add(_kind(each, arguments))
                compiled.append((each.kernel.name, each.constants, each._compile(arguments)))
        answer_host_reads(variant.kernel.name, arguments)

    triton.runtime.driver.set_active(_Driver(chip))
    device.kernel_chip = lambda _: chip
    Variant.launch = launch
    return compiled


def reuses_a_matrix_address(ptx):
    """Whether Hopper's tensor cores read one shared-memory address in two formats.

    ptxas 12.8 may then leave the second descriptor unset, which gives wrong results.
    """
    formats = defaultdict(set)
    for address, constant in re.findall(
        r"(?:or.b64|add.s64)\s+%rd\d+, (%rd\d+), (-?\d{18,});", ptx
    ):
        formats[address].add(int(constant) >> 32)
    return any(len(each) > 1 for each in formats.values())


def train(x, outputs, kernel=3, groups=1, **fused):
    weight = x.features.new_zeros(outputs, *[kernel] * len(x.shape), x.features.shape[1] // groups)
    out = vt.submanifold_conv(x, weight.requires_grad_(), groups=groups, **fused).features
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
    train(sites(rows, 4, torch.int64), 16)
    for dtype, width in (torch.float16, 4), (torch.float16, 64), (torch.float32, 32):
        wide = x.with_features(torch.zeros(rows, width, dtype=dtype).requires_grad_())
        coarse = vt.sparse_conv(wide, wide.features.new_zeros(2 * width, 3, 3, 3, width), stride=2)
        vt.rulebook(coarse, 3, submanifold=True).to_coarse  # noqa: B018
        vt.rulebook(wide, 3, 2).to_fine  # noqa: B018
        for groups in 2, width // 2, width:
            train(wide, width, groups=groups)


def exercise_networks(rows):
    """Fused norms, in training and in evaluation, and the check of a captured buffer."""
    for dtype in torch.float16, torch.float32:
        block = ResidualBlock(16, 96, bias=True).to(dtype)
        out = block(sites(rows, 3).to(dtype)).features
        out.backward(out.detach())
        with torch.no_grad():
            block.eval()(sites(rows, 3).to(dtype))
    empty_if_overflowed(1, torch.zeros(1, dtype=torch.int64), rows, num_warps=1)


def exercise_fixed():
    """In a captured graph, the kernel depends on the capacity."""
    weight = torch.zeros(256, 27, 128, dtype=torch.float16)
    for tiles in 1, 40, 80, 190:
        table = vt.rulebook(sites(128 * tiles, 3), 3, submanifold=True).to_coarse
        table.is_fixed, view = True, weight_view(weight.shape, 128, False)
        gather_multiply(weight[:, 0], table, False, weight, view, Epilogue())


def exercise_sorting(rows):
    """A wide strided layer sorts its rows only when there are many."""
    x, coarse = sites(rows, 3), vt.sparse_max_pool(sites(1, 3), 2)
    wide = coarse.with_features(torch.zeros(1, 256))
    vt.sparse_conv_transpose(wide, torch.zeros(256, 2, 2, 2, 256), stride=2, onto=x)


def exercise_channelwise(rows):
    x = sites(rows, 3).to(torch.float16)
    for dtype in torch.float16, torch.float32:
        train(
            x.with_features(torch.zeros(rows, 256, dtype=dtype).requires_grad_()), 256, groups=256
        )
    positions = torch.zeros(rows, 3, requires_grad=True)
    for out in (
        vt.sparse_max_pool(x, 2).features,
        vt.sparse_avg_pool(x, 3).features,
        vt.global_pool(x, "max"),
        vt.global_pool(x),
        vt.sample_voxels(x, positions.detach()),
    ):
        out.backward(out.detach())
    for points in positions, positions.detach().double():
        vt.voxelize_capped(points, 1, (0, rows), 5)
        vt.voxelize([points.detach()], 1, (0, rows))
        vt.voxelize(points.detach(), 1)


def exercise_dense(frames, side):
    """Video in both layouts, short rows and a small matrix; then ReLU on views with gaps."""
    modes = "circular", "reflect", "replicate"
    video = torch.empty(1, 64, frames, side, side + 1, dtype=torch.float16)
    last = video.contiguous(memory_format=torch.channels_last_3d)
    for x, history in (video, None), (last, last), (video.view(1, -1, 2, 2, 2), None):
        out = vt.pad(x.requires_grad_(), (1, 2, 1, 1, 2, 0), modes, history=history)
        out.backward(out.detach())
    for dtype in torch.bool, torch.bfloat16, torch.complex64:
        vt.pad(torch.zeros(frames, 3).to(dtype), (1, 1), value=torch.ones(()).to(dtype))
    vt.pad(torch.empty(3, dtype=torch.uint8), (0, 2**30 + side))
    for x in last[:, 8:], video[..., 1:]:
        out = vt.relu(x)
        out.backward(out.detach())
    vt.relu(torch.zeros(frames, dtype=torch.uint8)[::2])


def exercise_products(rows):
    """Layers on sparse tensors, whose rows cause no compile."""
    x = sites(rows, 3)
    for dtype, layer in [
        (torch.float16, vt.nn.Linear(256, 128)),
        (torch.bfloat16, vt.nn.Linear(83, 150)),
        (torch.float16, vt.nn.Linear(131, 259)),
        (torch.float32, vt.nn.Linear(64, 64, activation="relu")),
        (torch.float32, vt.nn.MLP(3, 64, 32)),
        (torch.float32, vt.nn.MLP(64, 128, 16)),
        (torch.bfloat16, vt.nn.MLP(32, 100, 20)),
        (torch.float16, vt.nn.MLP(64, 256, 64)),
        (torch.float16, vt.nn.MLP(128, 512, 128)),
    ]:
        features = torch.zeros(rows, next(layer.parameters()).shape[1], dtype=dtype)
        out = layer.to(dtype)(x.with_features(features.requires_grad_())).features
        out.backward(out.detach())


def exercise_tiles():
    """Each tile of the product kernel, by the route that needs the most shared memory."""
    for dtype in torch.int8, torch.float16, torch.float32:
        a, b = torch.zeros(99, 99, dtype=dtype), torch.zeros(99, 99, dtype=dtype)
        call = product.call_of(a, b, None, False, dtype != torch.int8, dtype)
        problem = call.problem()
        for route in {route.config: route for route in routes.candidates(problem)}.values():
            product.plan_route(call, problem, route)(a, b, Epilogue())
    wide = torch.empty(256, 256, dtype=torch.float16)
    vt.matmul_chain(wide.expand(500, 256, 256), wide[:, :128], wide[:128])
    vt.matmul_chain(wide[1:, 131:].expand(500, 255, 125), wide[131:, 3:], wide[3:, :29])
    vt.matmul(wide.new_empty(2048, 256), wide.new_empty(5001, 256).T, activation="relu")


def exercise_every_kernel(rows):
    exercise(rows, WIDTHS[::-1])  # a sample then has the widest
    exercise_dense(5, 64)
    exercise_products(rows)
    exercise_channelwise(rows)
    exercise_sorting(rows)
    exercise_networks(rows)


if __name__ == "__main__":
    chip = CHIPS[sys.argv[1]]
    compiled = compile_instead_of_launching(chip, sys.argv[2:] == ["sample"])
    exercise_every_kernel(200)
    first = {binary.hash for _, _, binary in compiled}
    for rows in 1, 16, 4096, 170_001:
        exercise(rows, WIDTHS[:3])
        exercise_sorting(rows)
    for rows in 16, 4096, 14_001:
        exercise_products(rows)
        exercise_channelwise(rows)
        exercise_networks(rows)
    for frames, side in (16, 47), (3, 129):
        exercise_dense(frames, side)
    later = {name for name, _, binary in compiled if binary.hash not in first}
    exercise_tiles()
    exercise_fixed()
    torch.backends.cuda.matmul.allow_tf32 = True
    vt.nn.MLP(64, 64, 64)(torch.zeros(100_000, 64))
    exercise(200, WIDTHS[-2:-1])
    report = {"recompiled": sorted(later), "spare_memory": {}, "matrix_units": {}, "at_risk": []}
    for name, constants, binary in compiled:
        spare = chip.shared_memory - binary.metadata.shared
        report["spare_memory"][f"{name} {constants}"] = spare
        if "PRECISION" in constants:
            code = binary.asm["amdgcn" if chip.is_amd else "ptx"]
            report["matrix_units"][f"{name} {constants}"] = "mfma" in code or "mma" in code
            report["at_risk"] += [f"{name} {constants}"] * reuses_a_matrix_address(code)
    print(json.dumps(report))
