"""Whole networks beside spconv, with every rulebook rebuilt in each step.

python benchmarks/networks.py scenes.npz [table] [rulebooks] [sizes] [learning] [first_pass]
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import scenes
import torch
import torch.nn.functional as F
from report import row, run_parts
from timing import extra, kernel_times, latencies, total

import voxtile as vt
import voxtile.spconv.pytorch as ours
from voxtile.sparse.geometry import linear_keys

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from spconv_networks import networks

TARGETS = (
    "fp16 inference 3x, native 4x, captured 8x in the mean; fp32 2.5x; autocast training 3x; "
    "rulebooks 2x; memory 1x, and 0.75x in training; first pass 30 s, then 2 s"
)
NATIVE = {"unet": vt.models.UNet, "encoder": vt.models.Encoder}


class Case(NamedTuple):
    network: str
    scene: str
    mode: str

    @property
    def dtype(self):
        return torch.float16 if self.mode == "fp16 inference" else torch.float32

    @property
    def trains(self):
        return self.mode.endswith("training")


CASES = [
    Case("unet", "kitti", "fp16 inference"),
    Case("unet", "office", "fp16 inference"),
    Case("encoder", "nuscenes", "fp16 inference"),
    Case("unet", "office", "fp32 inference"),
    Case("unet", "office x4", "autocast training"),
    Case("encoder", "nuscenes x4", "autocast training"),
    Case("encoder", "nuscenes x4", "fp32 training"),
]
SIZES = [
    Case(network, scene, mode)
    for network, batch in [("unet", "office x16"), ("encoder", "nuscenes x16")]
    for scene in (batch, "office of 2000000", "office of 2000")
    for mode in ("fp16 inference", "autocast training")
]


def peer():
    return importlib.import_module("spconv.pytorch")


def build(case, library):
    """The model and its tensor class. Both of spconv's interfaces get the same weights."""
    with torch.device("cuda"):
        make = NATIVE[case.network] if library is vt else getattr(networks(library), case.network)
        model = make()
        if library is not vt:
            torch.manual_seed(0)
            model.load_state_dict(getattr(networks(ours), case.network)().state_dict())
    model.optimiser = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    kind = vt.SparseTensor if library is vt else library.SparseConvTensor
    return model.to("cuda", case.dtype).train(case.trains), kind


def inputs(path, case):
    coords, *grid = scenes.load(path, case.scene, "cuda")
    return torch.randn(len(coords), 4, device="cuda", dtype=case.dtype), coords, *grid


def run(case, model, x):
    with (
        torch.set_grad_enabled(case.trains),
        torch.autocast("cuda", enabled=case.mode == "autocast training"),
    ):
        out = model(x)
    if case.trains:
        out.features.backward(torch.full_like(out.features, 1e-3))
        model.optimiser.zero_grad()
    return out


def step(case, model, kind, features, coords, *grid):
    # A tensor around the same live coordinates would share the last one's rulebooks.
    return run(case, model, kind(features, coords.detach(), *grid))


def another_scan(features, coords, shape, batch_size):
    """Mirrored, without a tenth of its voxels, in a larger grid."""
    kept = torch.rand(len(coords), device="cuda") < 0.9
    coords = coords[kept]
    coords[:, 2] = coords[:, 2].max() - coords[:, 2]
    return features[kept], coords, [size + 16 for size in shape], batch_size


def assert_agree(found, expected, tolerance):
    rows = []
    for out in found, expected:
        coords = out.coords if isinstance(out, vt.SparseTensor) else out.indices
        rows.append(out.features.detach()[linear_keys(coords, (2**15,) * 4).argsort()].float())
    assert (rows[0] - rows[1]).norm() < tolerance * rows[1].norm()


def peak_mebibytes(call, model):
    """Of one step, with the model's own weights."""
    torch.cuda.synchronize()
    others = torch.cuda.memory_allocated() - sum(t.nbytes for t in model.state_dict().values())
    torch.cuda.reset_peak_memory_stats()
    call()
    return round((torch.cuda.max_memory_allocated() - others) / 2**20)


def compare(path, case, repeats):
    """Prints a row, and returns the speed-ups: eager and native, then both captured."""
    given, built = inputs(path, case), [build(case, library) for library in (peer(), ours, vt)]
    steps = [partial(step, case, *each, *given) for each in built]
    tolerance = 1e-4 if case.mode.startswith("fp32") else 3e-2
    assert_agree(steps[1](), steps[0](), tolerance)
    peaks = [peak_mebibytes(call, model) for call, (model, _) in zip(steps, built, strict=True)]
    for eager, (model, kind) in zip(steps[1:3], built[1:], strict=True):
        if not case.trains:
            captured = vt.capture(model, kind(*another_scan(*given)))
            steps.append(partial(step, case, captured, kind, *given))
            assert_agree(steps[-1](), eager(), tolerance)
    theirs, *times = (each / 1000 for each in latencies(steps, repeats))
    cells = [f"{each:.2f} ({theirs / each:.1f}x)" for each in times] + [""] * (4 - len(times))
    row(*case, f"{theirs:.1f}", *cells, " / ".join(map(str, peaks)))
    return [theirs / each for each in times]


def table(path):
    """Milliseconds: spconv; ours on the same code, and native; both captured; then peak MiB."""
    gains = [compare(path, case, 20 if case.trains else 40) for case in CASES]
    means = (statistics.geometric_mean(column) for column in zip(*gains[:3], strict=True))
    row("Geometric mean", "", "fp16 inference", "", *(f"{each:.1f}x" for each in means), "")


def sizes(path):
    for case in SIZES:
        compare(path, case, 10 if case.scene.endswith("of 2000") else 5)
        torch.cuda.empty_cache()


def _peer_rulebooks(case, given):
    """A step that repeats the calls in which spconv finds its pairs."""
    operators, calls = importlib.import_module("spconv.pytorch.ops"), []

    def noted(function, *args, **kwargs):
        calls.append(partial(function, *args, **kwargs))
        return calls[-1]()

    names = "get_indice_pairs", "get_indice_pairs_implicit_gemm"
    with mock.patch.multiple(
        operators, **{n: partial(noted, getattr(operators, n)) for n in names}
    ):
        step(case, *build(case, peer()), *given)
    return lambda: [call() for call in calls]


def rulebooks(path):
    """Kernel microseconds. Ours is all the work that fresh coordinates add to a step."""
    for case in CASES[:3] + CASES[4:6]:
        given, (model, kind) = inputs(path, case), build(case, vt)
        fresh = partial(step, case, model, kind, *given)
        steps = _peer_rulebooks(case, given), fresh, partial(run, case, model, kind(*given))
        theirs, fresh, cached = kernel_times(steps, repeats=3)
        theirs, own = total(theirs), total(extra(fresh, cached))
        row(*case, f"{theirs:.0f} / {own:.0f}", f"{theirs / own:.2f}x")


def learning(path):
    """The U-Net learns each voxel's occupied neighbours, from the same weights and scans."""
    case = Case("unet", "office", "autocast training")
    _, coords, *grid = inputs(path, case)
    curves = []
    for library in peer(), ours:
        (model, kind), scaler, losses = build(case, library), torch.amp.GradScaler(), []
        optimiser = model.optimiser
        torch.manual_seed(1)
        for _ in range(200):
            kept = coords[torch.rand(len(coords), device="cuda") < 0.8]
            features = torch.randn(len(kept), 4, device="cuda") * 0.1 + 1
            book = vt.rulebook(vt.SparseTensor(features, kept, *grid), 3, submanifold=True)
            labels = (book.input_rows >= 0).sum(1).clamp(max=19)
            with torch.autocast("cuda"):
                loss = F.cross_entropy(model(kind(features, kept, *grid)).features, labels)
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).view(10, 20).mean(1).tolist())
    row("Steps", *(f"to {end}" for end in range(20, 201, 20)))
    for name, curve in zip(("spconv", "voxtile"), curves, strict=True):
        row(name, *(f"{each:.3f}" for each in curve))


FIRST_PASS = """
import sys, time, torch, networks as n
case = n.CASES[0]
arguments = *n.build(case, n.vt), *n.inputs(sys.argv[1], case)
torch.cuda.synchronize()
start = time.perf_counter()
n.step(case, *arguments)
torch.cuda.synchronize()
print(f"{time.perf_counter() - start:.1f} s")
"""


def first_pass(path):
    """With an empty Triton cache, and then in a second process. Importing Triton counts."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", FIRST_PASS, Path(path).resolve()]
        options = {"cwd": Path(__file__).parent, "env": os.environ | {"TRITON_CACHE_DIR": cache}}
        row(*(subprocess.check_output(command, text=True, **options).strip() for _ in range(2)))


if __name__ == "__main__":
    run_parts(__doc__, TARGETS, [table, rulebooks, sizes, learning, first_pass], takes_scenes=True)
