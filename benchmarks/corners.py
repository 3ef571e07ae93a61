"""Every operator through every interface, at three sizes, worst first.

python benchmarks/corners.py scenes.npz [--device cpu] [--match WORD] [--compiled]
    [--new-rows] [--no-large]
"""

import argparse
import importlib
import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import scenes
import torch
import torch.nn.functional as F
from report import row
from torch import nn

import voxtile as vt
import voxtile.spconv.pytorch as replacement

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sparse_operators import NAMES, Operator

SIZES = {"tiny": 0.002, "usual": 1, "large": 10}
ROWS, CHANNELS = 60_000, 48  # no tile was tuned for this width


def seconds(step, device):
    """The median wall time of at least three calls, and of as many as fit in 0.1 s."""
    synchronize, times = getattr(torch, device).synchronize, []
    step()
    while len(times) < 3 or sum(times) < 0.1:
        synchronize()
        start = time.perf_counter()
        step()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def passes(function, *leaves):
    """Inference, and training."""

    @torch.no_grad()
    def infer():
        return function()

    def train():
        out = function()
        torch.autograd.grad(out, leaves, out.detach())

    return infer, train


def copies(*tensors):
    """The memory floor: a copy that moves the tensors' bytes once, and one that does so twice."""
    moved = sum(tensor.nbytes for tensor in tensors) // 2
    return [tensors[0].new_ones(n * moved, dtype=torch.uint8).clone for n in (1, 2)]


def sparse_cases(path, scale, place, given):
    """Each call starts from fresh coordinates."""
    coords, *grid = scenes.load(path, f"nuscenes of {int(ROWS * scale)}", place["device"])
    grid[0] = (coords[:, 1:].amax(0) + 8).tolist()
    stored = torch.randn(len(coords), CHANNELS, **place)
    features = stored.detach().requires_grad_()
    counts = itertools.cycle(range(len(coords), len(coords) * 3 // 4, -1))

    def steps(operator, run=None):
        run, tensor = operator.to(**place) if run is None else run, operator.tensor

        def fresh():
            if not given.new_rows:
                return run(tensor(features, coords.detach(), *grid))
            rows = next(counts)
            features.data = stored[:rows]
            return run(tensor(features, coords[:rows], *grid))

        return passes(fresh, features, *operator.parameters())

    def build(name, spconv=replacement):
        operator = Operator(name.removesuffix(" apart"), CHANNELS, spconv=spconv)
        add = vt.sparse_add if name.startswith("native") else spconv.functional.sparse_add
        if name.endswith("add"):
            operator.layer.function = lambda x: add(x, x)
        elif name.endswith("add apart"):  # to a tensor that has half of the sites
            other = operator.tensor(stored[::2].clone(), coords[::2].clone(), *grid)
            operator.layer.function = lambda x: add(x, other)
        return operator

    names = [*NAMES, "native add apart", "spconv add apart"]
    for name in names:
        interface, kind = name.split(maxsplit=1)
        if kind == "dense":  # its cost is the grid's
            continue
        ours = steps(operator := build(name))
        peer = "copy", lambda ours=ours: copies(features, ours[0]())
        if place["device"] == "cuda" and f"spconv {kind}" in names:
            real = importlib.import_module("spconv.pytorch")
            peer = "spconv", partial(steps, build(f"spconv {kind}", real))
        yield kind, interface, ours, *peer
        if given.compiled and interface == "native" and kind != "sample":
            torch.compiler.reset()  # they share one `forward`, which may compile only eight times
            yield kind, "compiled", steps(operator, torch.compile(operator, fullgraph=True)), *peer


def point_cases(path, scale, place, _):
    scan = torch.from_numpy(np.load(path)["kitti points"])
    count = int(len(scan) * scale)
    points = torch.cat([scan + 0.3 * copy for copy in range(-(-count // len(scan)))])[:count]
    points = points.to(place["device"]).requires_grad_()
    for name, function in {
        "voxelize": lambda: vt.voxelize(points, 0.1).tensor.features,
        "voxelize_capped": lambda: vt.voxelize_capped(points, 0.1, (-80, 80), 5).points,
    }.items():
        ours = passes(function, points)
        yield name, "function", ours, "copy", lambda ours=ours: copies(points, ours[0]())


def dense_cases(_, scale, place, given):
    def new(*shape):
        return torch.randn(shape, **place).requires_grad_()

    video = new(1, max(int(40 * scale), 1), 7, *[91 if scale >= 1 else 23] * 2)
    rows, amounts = new(int(ROWS * scale), 83), (1, 1, 2, 2, 2, 0)
    mlp = nn.Sequential(nn.Linear(83, 150), nn.ReLU(), nn.Linear(150, 21))
    padding = partial(F.pad, pad=amounts, mode="reflect")
    for name, x, module, theirs in [
        ("pad", video, vt.nn.Pad(amounts, "reflect"), padding),
        ("relu", video, vt.nn.ReLU(), nn.ReLU()),
        ("product", rows, vt.nn.Linear(83, 150), nn.Linear(83, 150)),
        ("chain", rows, vt.nn.MLP(83, 150, 21), mlp),
    ]:
        own, others = (
            [*each.to(**place).parameters()] if isinstance(each, nn.Module) else []
            for each in (module, theirs)
        )

        def taken_over(x, theirs=theirs):
            with vt.use_kernels():
                return theirs(x)

        functions = {
            "pad": partial(vt.pad, pad=amounts, mode="reflect"),
            "relu": vt.relu,
            "product": lambda x, w=own: vt.matmul(x, w[0].T, bias=w[1]),
            "chain": lambda x, w=own: vt.matmul_chain(
                x, w[0].T, w[2].T, add0=w[1], activation="relu", add1=w[3]
            ),
        }
        interfaces = [("function", functions[name], own), ("module", module, own)]
        interfaces += [("use_kernels", taken_over, others)]
        peer = partial(passes, partial(theirs, x), x, *others)
        for interface, function, weights in interfaces:
            yield name, interface, passes(partial(function, x), x, *weights), "PyTorch", peer
        if given.compiled:
            ours, peer = (
                passes(partial(torch.compile(each, fullgraph=True), x), x, *weights)
                for each, weights in [(module, own), (theirs, others)]
            )
            yield name, "compiled", ours, "compiled PyTorch", lambda peer=peer: peer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="the file that scenes.py wrote")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--match", default="", help="only operators whose name holds this")
    parser.add_argument("--compiled", action="store_true", help="also through torch.compile")
    parser.add_argument("--new-rows", action="store_true", help="another count in each sparse call")
    parser.add_argument("--no-large", action="store_true", help="that size is slow on a CPU")
    given = parser.parse_args()
    sizes = [size for size in SIZES if not (given.no_large and size == "large")]
    place = {"device": given.device, "dtype": torch.half if given.device == "cuda" else torch.float}
    results = {}
    for size in sizes:
        scale = SIZES[size]
        for cases in sparse_cases, point_cases, dense_cases:
            torch.compiler.reset()
            for *case, ours, peer, theirs in cases(given.scenes, scale, place, given):
                if given.match in case[0]:
                    pairs = zip(ours, theirs(), strict=True)
                    times = [[seconds(step, given.device) for step in pair] for pair in pairs]
                    results.setdefault((*case, peer), {})[size] = times
    print("Microseconds (and the peer's time over ours) for inference / training")
    row("Operator", "Interface", "Peer", *sizes)
    for case, by_size in sorted(
        results.items(), key=lambda r: min(b / a for a, b in r[1]["usual"])
    ):
        cells = ([f"{1e6 * a:.0f} ({b / a:.3g}x)" for a, b in each] for each in by_size.values())
        row(*case, *map(" / ".join, cells))


if __name__ == "__main__":
    main()
