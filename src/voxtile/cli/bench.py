"""`voxtile bench`: wall time of the reference networks, with rulebooks rebuilt in each step."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxtile.cli.occupancy import describe
from voxtile.cli.street import scan_street
from voxtile.io import read_points
from voxtile.models import Encoder, UNet
from voxtile.sparse.geometry import linear_keys
from voxtile.sparse.tensor import SparseTensor
from voxtile.sparse.voxelize import voxelize

CHANNELS = 4
MARGIN = 96  # cells beyond the last voxel, as Pointcept leaves, so that no level is empty


class Mode(NamedTuple):
    name: str
    dtype: torch.dtype
    training: bool = False


MODES = {
    "cpu": [Mode("fp32 inference", torch.float32)],
    "cuda": [
        Mode("fp16 inference", torch.float16),
        Mode("fp32 inference", torch.float32),
        Mode("autocast training", torch.float32, training=True),
    ],
}


def scene(
    scan: Path | None, columns: int | None, dtype: str | None, voxel_size: float | None
) -> SparseTensor:
    """The scan's voxels on axes (z, y, x), with random features."""
    voxel_size = voxel_size or 0.05
    if scan is None:
        points, source = scan_street(0, beams=64, turns=2048).positions, "A simulated street"
    else:
        source = scan.name
        if scan.suffix.lower() == ".bin":
            columns, dtype = 4 if columns is None else columns, dtype or "float32"
            source += f", read as {columns} {dtype} columns"
        points = read_points(scan, fields=(), columns=columns, dtype=dtype)
    if not points.isfinite().all(1).any():
        raise ValueError(f"{source} has no finite points")
    try:
        voxels = voxelize(points.flip(1), voxel_size).tensor
        print(f"{source}: {describe(len(points), voxels, voxel_size)}")
    except ValueError as error:  # the cause may be how a .bin file was read
        raise ValueError(f"{source}: {error}") from None
    shape = [size - 1 + MARGIN for size in voxels.shape]
    return SparseTensor(torch.randn(len(voxels.features), CHANNELS), voxels.coords, shape, 1)


def _peer(device: torch.device) -> ModuleType | None:
    if find_spec("spconv") is None:
        print("spconv is not installed, so voxtile runs alone")
        return None
    if import_module("spconv").__name__ == "voxtile.spconv":
        print("The installed spconv is voxtile's alias, so voxtile runs alone")
        return None
    from voxtile.cli import spconv_twin

    if device.type != spconv_twin.DEVICE_TYPE:
        print(f"This build of spconv is not for {device.type}, so voxtile runs alone")
        return None
    if device.type == "cpu" and torch.get_num_threads() > 1:
        print("On more than one thread, spconv gets some rows wrong, so the outputs will differ")
    return spconv_twin


def _step(
    model: nn.Module, tensor: Callable[..., Any], x: SparseTensor, mode: Mode
) -> tuple[float, Tensor]:
    """Its milliseconds, and the output's rows in sorted order."""
    model.train(mode.training).zero_grad()
    inputs = x.features.to(mode.dtype), x.coords, x.shape, x.batch_size
    synchronize = getattr(torch, x.device.type).synchronize
    synchronize()
    start = time.perf_counter()
    with (
        torch.set_grad_enabled(mode.training),
        torch.autocast(x.device.type, enabled=mode.training),
    ):
        out = model(tensor(*inputs))
    if mode.training:
        F.mse_loss(out.features.float(), torch.ones_like(out.features).float()).backward()
    synchronize()
    milliseconds = 1000 * (time.perf_counter() - start)
    order = linear_keys(out.coords, (x.batch_size, *x.shape)).argsort()
    return milliseconds, out.features.detach()[order]


def _measure(
    rivals: list[tuple[nn.Module, Callable[..., Any]]], x: SparseTensor, mode: Mode, repeats: int
) -> list[tuple[float, Tensor]]:
    """Each one's median time, and its output. They take turns, since a machine's speed drifts."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(repeats + 1 + (x.device.type == "cuda")):
        steps = [_step(*rival, x, mode) for rival in rivals]
        for own, (milliseconds, _) in zip(times, steps, strict=True):
            own.append(milliseconds)
    return [
        (statistics.median(own[-repeats:]), rows.double())
        for own, (_, rows) in zip(times, steps, strict=True)
    ]


def bench(x: SparseTensor, repeats: int | None) -> None:
    on_gpu = x.device.type == "cuda"
    repeats = repeats or (20 if on_gpu else 3)
    chip = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{chip}, PyTorch {torch.__version__}, median of {repeats} steps")
    peer = _peer(x.device)
    print(f"\n{'':<27}voxtile ms" + ("  spconv ms  speed-up  difference" if peer else ""))
    for name, network in ("unet", UNet), ("encoder", Encoder):
        for mode in MODES[x.device.type]:
            model = network(CHANNELS).to(x.device, mode.dtype)
            twins = [(peer.twin(model), peer.TwinTensor.of)] if peer else []
            (ours, result), *others = _measure([(model, SparseTensor), *twins], x, mode, repeats)
            line = f"{name:<9}{mode.name:<18}{ours:10.1f}"
            for theirs, rival in others:
                difference = (result - rival).norm() / rival.norm()
                line += f"{theirs:11.1f}{theirs / ours:9.2f}x{difference:12.1e}"
            print(line, flush=True)
