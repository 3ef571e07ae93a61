"""Seeded random calls on the GPU, each checked against the portable path.

python tests/soak.py [CALLS [FIRST_SEED]]
"""

import gc
import random
import sys
from unittest import mock

import torch
from oracle import TOLERANCE, random_coords
from sparse_operators import NAMES, Operator

from voxtile.runtime import cpu
from voxtile.runtime import device as devices

# Each combination is compiled, so there are few.
CHANNELS = 4, 18, 64
WINDOWS = (2, 2, 0), (3, 2, 1), (3, 1, 0)
DTYPES = torch.float16, torch.bfloat16, torch.float32
ROUNDINGS = 8  # an inverse layer follows another, and a norm's gradients cancel


def check_call(seed, device, most_rows, dtypes):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    name, channels, dtype = (choose.choice(options) for options in (NAMES, CHANNELS, dtypes))
    shape = [choose.randint(3, 30) for _ in range(choose.choice([2, 3]))]
    batch_size, rows = choose.randint(1, 3), int((most_rows + 1) ** choose.random()) - 1
    rows += 8 * ("norm" in name)  # the statistics of fewer are mostly rounding
    coords = random_coords(rows, shape, batch_size, duplicates=choose.choice([0, rows // 9]))
    features = torch.randn(len(coords), channels).to(dtype)
    operator = Operator(name, channels, len(shape), choose.choice(WINDOWS)).to(device, dtype)
    found = operator.train_at(features.to(device), coords.to(device), shape, batch_size)
    with (
        mock.patch.object(devices, "kernel_chip", lambda _: None),
        mock.patch.object(cpu, "has_cpu_kernels", lambda: False),
    ):
        operator.to("cpu", torch.float64)
        expected = operator.train_at(features.double(), coords.clone(), shape, batch_size)
    # A bias before a norm has a gradient of pure rounding, so all gradients share one scale.
    scales = expected[0].norm(), *[max(each.norm() for each in expected[1:])] * (len(expected) - 1)
    for ours, exact, scale in zip(found, expected, scales, strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, dtype), f"seed {seed}: {name}"
        # A long sum may truly pass float16's range, and must then be that same infinity.
        is_right_infinity = ours.isinf().cpu() & (ours.cpu() == exact.to(dtype))
        error = (ours.cpu() - exact).masked_fill(is_right_infinity, 0).norm()
        assert error <= ROUNDINGS * TOLERANCE[dtype] * scale, (
            f"seed {seed}: {name}, {error / scale}"
        )


def live_bytes():
    """Without cuBLAS's workspaces, and the list of taps that is kept for each geometry."""
    from voxtile.sparse.rulebook import following, row_order

    for cached in following.finding, following.entering, row_order._sides:
        cached.cache_clear()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    return torch.cuda.memory_allocated()


if __name__ == "__main__":
    calls = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    start = live_bytes()
    with torch.autograd.set_multithreading_enabled(False):  # its threads hold the last gradients
        for seed in range(first, first + calls):
            check_call(seed, "cuda", 5000, DTYPES)
    kept = live_bytes() - start
    print(f"{calls} calls agree. {kept} more bytes are live than at the start")
    assert kept == 0
