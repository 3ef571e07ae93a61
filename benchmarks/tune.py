"""Time other tiles around the choices in voxtile/sparse/conv/configs.py, to inform that file.

python benchmarks/tune.py scenes.npz "kitti,64,64,float16,forward" "office,96,96,float16,weight"
"""

import argparse
import itertools
import json
import multiprocessing
import os
from functools import partial
from unittest import mock

import scenes
import torch
from timing import kernel_times, total
from triton.runtime.errors import OutOfResources

import voxtile as vt
from voxtile.epilogue import Epilogue
from voxtile.runtime.launch import power_of_two
from voxtile.sparse.conv import configs, gather_kernel, weight_kernel
from voxtile.sparse.conv.configs import GatherConfig, PairConfig


def gather_candidates(inputs, outputs, size):
    width = max(power_of_two(outputs), 16)
    columns = {(min(width, most), 0) for most in ((128, 256) if size == 2 else (64, 128))}
    if outputs in (48, 96, 192):
        columns = {(width // 2, width // 4), (width, 0)}
    depth = power_of_two(inputs)
    depths = {
        (min(depth, d // size), 1, 1) for d in (64, 128, 256) if min(depth, d // size) * size >= 32
    }
    depths |= {
        (depth, d // size // depth, 1)
        for d in (32, 64, 128, 256)
        if d // size > depth and depth <= 32
    }
    if inputs == 96:
        depths = {(32, 1, 1), (32, 1, 3), (64, 1, 1), (128, 1, 1)}
    if inputs == 16:
        depths |= {(16, 1, 2)}
    shapes = [(64, 4), (128, 4), (128, 8), (256, 8)] + [(64, 2), (32, 1), (32, 2)] * (outputs <= 32)
    for (rows, warps), column, depth, stages in itertools.product(
        shapes, columns, depths, (3, 5, 7, 9)
    ):
        held = rows * sum(column) * size // 2 // warps // 32
        memory = (
            (rows + sum(column) * size // 2)
            * depth[0]
            * depth[1]
            * depth[2]
            * size
            * (stages + 1)
            // 2
        )
        if held <= 128 and memory < 225000 and (stages < 9 or memory < 100000 or outputs >= 256):
            yield GatherConfig(rows, *column, *depth, warps, stages)


def pair_candidates(inputs, outputs, size):
    wide, deep = (max(power_of_two(channels), 16) for channels in (outputs, inputs))
    limits = (
        [(128, 128), (128, 256), (256, 128)] if size == 2 else [(64, 64), (128, 64), (128, 128)]
    )
    tiles = {(min(wide, a), min(deep, b)) for a, b in limits}
    if inputs == 96:
        tiles |= {(128, 32)}
    for (a, b), pairs, stages in itertools.product(tiles, (32, 64, 128, 256), (3, 5, 7)):
        blocks = -(-outputs // a) * -(-inputs // b)
        if (
            (a + b) * pairs * size * (stages + 1) // 2 > 220000
            or (pairs == 256 and a > 32)
            or (size == 4 and (pairs > 64 or stages > 5))
        ):
            continue
        for warps in (1, 2, 4) if a <= 32 else (4, 8) if a >= 128 else (4,):
            if a * b * size // 2 // warps // 32 > 128 or (a + b) * pairs * size // warps > 20000:
                continue
            waves = (2, 4, 8, 16) if a <= 32 else (1, 2, 3, 4)
            for workers in {max(132 * w // blocks, 27) for w in waves} | (
                {54, 81} if blocks > 4 else set()
            ):
                for precision in ("", "bf16x6", "tf32x3") if size == 4 else ("",):
                    yield PairConfig(pairs, a, b, workers, warps, stages, precision)


def steps(path, case, small=False):
    """Each candidate for a case, and a function that runs it."""
    scene, inputs, outputs, dtype, product, *kernel = case.split(",")
    inputs, outputs, dtype = int(inputs), int(outputs), getattr(torch, dtype)
    coords, *grid = scenes.load(path, scene, "cuda")
    coords = coords[:256] if small else coords
    rows, grad = (
        torch.randn(len(coords), c, device="cuda", dtype=dtype) for c in (inputs, outputs)
    )
    x = vt.SparseTensor(rows, coords, *grid)
    table = vt.rulebook(x, int(*kernel or [3]), submanifold=True).to_coarse
    weight = torch.randn(outputs, table.taps, inputs, device="cuda", dtype=dtype)
    if product == "weight":
        choice, candidates = "pair_config", pair_candidates
        run = partial(weight_kernel.weight_gradient, grad, rows, table, True, dtype)
    else:
        choice, candidates = "gather_config", gather_candidates
        back = product == "input"
        weight = weight.permute(2, 1, 0).contiguous().permute(2, 1, 0) if back else weight
        run = partial(gather_kernel.gather_multiply, rows, table, back, weight, Epilogue())

    def step(config):
        with mock.patch.object(configs, choice, lambda *_: config):
            return run()

    return {c: partial(step, c) for c in sorted(set(candidates(inputs, outputs, dtype.itemsize)))}


def runnable(path, cases, shares, share):
    """Compile one share of the candidates, and return those that fit the chip."""
    fitting = set()
    for case in cases:
        for config, step in steps(path, case, small=True).items():
            code = config._replace(workers=0) if isinstance(config, PairConfig) else config
            if hash(tuple(v for v in code if isinstance(v, int))) % shares == share:
                try:
                    step()
                    fitting.add((case, config))
                except OutOfResources:
                    pass
                except Exception as error:
                    print(case, config, repr(error)[:100])
    return fitting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="the file that scenes.py wrote")
    parser.add_argument("cases", nargs="+", help="scene,inputs,outputs,dtype,product[,kernel]")
    parser.add_argument("--log", default=os.devnull, help="where to write every timing")
    arguments = parser.parse_args()
    shares = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(shares) as pool:
        compile_share = partial(runnable, arguments.scenes, arguments.cases, shares)
        fitting = set().union(*pool.map(compile_share, range(shares), 1))
    print(len(fitting), "candidates", flush=True)
    with open(arguments.log, "w") as log:
        for case in arguments.cases:
            tried = {c: s for c, s in steps(arguments.scenes, case).items() if (case, c) in fitting}
            times = map(total, kernel_times(list(tried.values()), repeats=3))
            ranked = sorted(zip(times, tried, strict=True))
            print(case, *(f"{time:.1f} {tuple(config)}" for time, config in ranked[:2]), flush=True)
            print(json.dumps([case, ranked]), file=log, flush=True)


if __name__ == "__main__":
    main()
