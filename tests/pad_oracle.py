"""Padding by NumPy, and seeded random cases."""

import random
from typing import NamedTuple

import numpy as np
import torch

MODES = ["constant", "replicate", "reflect", "symmetric", "circular"]
NUMPY_MODES = {"replicate": "edge", "circular": "wrap"}


def sources(shape, pairs, modes):
    """The flat input index that each output element shows, or -1."""
    index = np.arange(np.prod(shape)).reshape(shape)
    for axis, ((before, after), mode) in enumerate(zip(pairs, modes, strict=True)):
        index = np.moveaxis(index, axis, 0)
        start, end = max(-before, 0), max(-after, 0)
        if mode in ("constant", "circular"):
            index, start, end = index[start : len(index) - end], 0, 0
        widths = [(max(before, 0), max(after, 0))] + [(0, 0)] * (len(shape) - 1)
        options = {"constant_values": -1} if mode == "constant" else {}
        index = np.pad(index, widths, NUMPY_MODES.get(mode, mode), **options)
        index = np.moveaxis(index[start : len(index) - end], 0, axis)
    return torch.from_numpy(index.copy())


def padded(x, pairs, modes, value=0):
    values = torch.cat([x.detach().cpu().flatten(), torch.tensor([value], dtype=x.dtype)])
    return values[sources(x.shape, pairs, modes)]


def folded(grad, shape, pairs, modes):
    """The input's gradient in float64."""
    index = sources(shape, pairs, modes).flatten() + 1
    sums = np.bincount(index, grad.cpu().double().flatten(), np.prod(shape) + 1)
    return torch.from_numpy(sums[1:]).view(shape)


def same_bits(a, b):
    a, b = (t.detach().cpu().contiguous() for t in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)
    )


def small_integers(shape, dtype, device):
    """Values whose sums are exact in float32, so that gradients can be compared bit for bit."""
    return torch.randint(-8, 9, tuple(shape), device=device).to(dtype)


def relaid(values, layout):
    """The same values in other memory. Whatever surrounds them is 99."""
    if layout == "channels last" and values.ndim > 2:
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        order = tuple(range(values.ndim))[::-1]
        return values.permute(order).contiguous().permute(order)
    if layout == "stepped":
        return values.new_full((*values.shape, 2), 99)[..., 1].copy_(values)
    if layout in ("cut", "cut at a vector"):
        margin = 1 if layout == "cut" else 16
        whole = values.new_full((*values.shape[:-1], values.shape[-1] + 2 * margin), 99)
        return whole[..., margin:-margin].copy_(values)
    return values


LAYOUTS = ["contiguous", "channels last", "reversed", "stepped", "cut", "cut at a vector"]


class Case(NamedTuple):
    shape: list
    pairs: list
    modes: list
    layout: str
    dtype: torch.dtype


def _amounts(rng, length, mode, widest):
    while True:
        before, after = (rng.choice([0, 1, 2, rng.randint(-length - 2, widest)]) for _ in range(2))
        crops_first = mode in ("constant", "circular")
        if length + (min(before, 0) + min(after, 0) if crops_first else before + after) > 0:
            return before, after


def random_case(seed, rank=None, lengths=None):
    rng = random.Random(seed)
    rank = rank or 1 + seed % 8
    usual = [1, 2, 3, 5, 8, 16, 17] if rank <= 3 else [1, 2, 3, 4, 8] if rank <= 5 else [1, 2, 3]
    shape = [rng.choice(lengths or usual) for _ in range(rank)]
    modes = [rng.choice(MODES) for _ in shape] if seed % 3 else [MODES[seed % 5]] * rank
    pairs = [(0, 0)] * rank
    for axis in rng.sample(range(rank), rng.randint(1, min(rank, 3))):
        widest = 3 * shape[axis] if rank <= 2 else 3
        pairs[axis] = _amounts(rng, shape[axis], modes[axis], widest)
    dtype = rng.choice([torch.float16, torch.float32, torch.float64])
    return Case(shape, pairs, modes, rng.choice(LAYOUTS), dtype)
