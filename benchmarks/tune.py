"""Time the tiles around the choices in voxtile/sparse/conv/configs.py, to inform that file.

python benchmarks/tune.py scenes.npz kitti,64,64,float16,forward office,96,96,float16,weight
"""

import argparse
import contextlib
import itertools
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
from voxtile.runtime import device
from voxtile.sparse.conv import configs, gather_kernel, weight_kernel
from voxtile.sparse.conv.operands import weight_view


def around(config, taps):
    """The config, and all that differ from it by one step in up to three fields."""

    def others(field, value):
        if field == "stages":
            return {max(value - 2, 3), value + 2}
        if field == "workers":
            return {max(value * sixths // 6, taps) for sixths in (3, 4, 9, 12)}
        if field == "precision":
            return {"tf32x3", "bf16x6"} if "x" in value else set()
        least, most = {"warps": (1, 8), "rows": (32, 128)}.get(field, (16, 256))
        return {size for size in (value // 2, value * 2) if least <= size <= most}

    choices = [{value, *others(field, value)} for field, value in config._asdict().items()]
    return [
        type(config)(*values)
        for values in itertools.product(*map(sorted, choices))
        if sum(a != b for a, b in zip(values, config, strict=True)) <= 3
    ]


def steps(path, case, most_rows=None):
    """The present choice for a case, and for each candidate a function that runs it."""
    scene, *channels, dtype, product = case.split(",")
    inputs, outputs = map(int, channels)
    coords, *grid = scenes.load(path, scene, "cuda")
    coords = coords[:most_rows]
    random = partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
    rows = random(len(coords), inputs)
    table = vt.rulebook(vt.SparseTensor(rows, coords, *grid), 3, submanifold=True).to_coarse
    shape = table.chip, rows.itemsize, device.precision(table.chip, rows.dtype), inputs, outputs
    view = weight_view((outputs, table.taps, inputs), inputs, False)
    if product == "weight":
        chooser, chosen = "pair_config", configs.pair_config(*shape, table.taps, 1)
        operands = random(len(rows), outputs), rows, table, True, view, rows.dtype
        run = partial(weight_kernel.weight_gradient, *operands)
    else:
        chooser, chosen = "gather_config", configs.gather_config(*shape)
        weight = random(outputs, table.taps, inputs)
        run = partial(gather_kernel.gather_multiply, rows, table, False, weight, view, Epilogue())

    def step(config):
        gather_kernel._plan.cache_clear()
        weight_kernel._plan.cache_clear()
        with mock.patch.object(configs, chooser, lambda *_: config):
            run()

    return chosen, {config: partial(step, config) for config in around(chosen, table.taps)}


def compile_share(path, cases, shares, share):
    """Compile one share of the candidates, and return those that fit the chip."""
    fitting = set()
    for case in cases:
        for config, step in list(steps(path, case, 256)[1].items())[share::shares]:
            with contextlib.suppress(OutOfResources):
                step()
                fitting.add((case, config))
    return fitting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", help="the file that scenes.py wrote")
    parser.add_argument("cases", nargs="+", help="scene,inputs,outputs,dtype,forward or weight")
    arguments = parser.parse_args()
    shares = len(os.sched_getaffinity(0))
    with multiprocessing.get_context("spawn").Pool(shares) as pool:
        work = partial(compile_share, arguments.scenes, arguments.cases, shares)
        fitting = set().union(*pool.map(work, range(shares), 1))
    for case in arguments.cases:
        chosen, candidates = steps(arguments.scenes, case)
        tried = [config for config in candidates if (case, config) in fitting]
        traces = kernel_times([candidates[config] for config in tried], repeats=3)
        times = dict(zip(tried, map(total, traces), strict=True))
        print(f"{case}: now {times[chosen]:.1f} us with {chosen}")
        for config in sorted(times, key=times.get)[:3]:
            print(f"  {times[config]:.1f} {tuple(config)}")


if __name__ == "__main__":
    main()
