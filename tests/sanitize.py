"""Run every kernel on awkward shapes, for a memory checker to watch.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/sanitize.py
"""

import torch
from oracle import random_coords
from product_oracle import prefer_kernels
from pytest import MonkeyPatch
from sparse_operators import NAMES, Operator
from test_capture import Rerun, scan

import voxtile as vt
from voxtile.sparse.conv import gather_kernel


def train(function, *tensors):
    out = function(*(tensor.requires_grad_() for tensor in tensors))
    out.backward(out.detach())


def into_zeros(product):
    """The checker misses cuBLAS's bulk stores, and would take their results as never written."""

    def call(*operands, **options):
        out = product(*operands, **options)
        return (
            out if out.requires_grad else product(*operands, **options, out=torch.zeros_like(out))
        )

    return call


def with_spare_rows_written(gather):
    """A captured layer skips the rows past the count. Row-wise operators still read them."""

    def call(rows, table, *rest):
        out = gather(rows, table, *rest)
        if table.is_fixed:
            out[int(table.row_count[0]) :] = 0
        return out

    return call


def exercise_sparse(device, dtype, rows, channels):
    shape = 5, 7, 11
    for name in NAMES:
        if name.startswith("native") or name == "spconv pointwise":  # whose weight is turned
            coords = random_coords(rows, shape, 2, duplicates=rows // 40).to(device)
            features = torch.randn(len(coords), channels).to(device, dtype)
            Operator(name, channels).to(device, dtype).train_at(features, coords, shape, 2)


def exercise_points(device, rows):
    points = torch.rand(rows, 5, device=device) * 9 - 1
    train(lambda cloud: vt.voxelize(cloud, 0.7).tensor.features, points)
    train(lambda cloud: vt.voxelize([cloud, cloud[1:]], 0.7, (0, 7)).tensor.features, points)
    train(lambda cloud: vt.voxelize_capped(cloud, 0.7, (0, 7), 3, 50).points, points)


def exercise_dense(device, dtype):
    def new(*shape):
        return torch.randn(shape).to(device, dtype)

    for x in new(1, 3, 5, 7, 37), new(1, 5, 7, 9, 8).movedim(-1, 1), new(2, 3, 4, 9, 9)[..., 1::2]:
        train(lambda x: vt.pad(x, (2, -1, 1, 3, 2, 0), ("circular", "reflect", "replicate")), x)
        train(vt.relu, x)
    train(lambda x: vt.pad(x, (23, 1, 2, 29), "replicate"), new(3, 5, 7))
    for m, n, k in (1, 1, 1), (17, 1, 33), (131, 67, 259):
        train(vt.matmul, new(m, k), new(n, k).T)
    chain = new(131, 33), new(33, 77), new(77, 5)
    train(lambda *operands: vt.matmul_chain(*operands, activation="relu"), *chain)


def exercise_capture(device):
    """The second scan overflows the first one's buffers."""
    model = vt.models.UNet(4, 3, stem=16, down=[(16, 1)], up=[(16, 1)]).to(device).eval()
    captured = vt.capture(model, scan(64, (4, 4, 4), device))
    captured(scan(70, (4, 5, 6), device))


if __name__ == "__main__":
    patches = MonkeyPatch()
    prefer_kernels(patches)
    patches.setattr("voxtile.capturing.cuda.Graph", Rerun)  # a graph needs the caching allocator
    for name in "mm", "addmm", "matmul":
        patches.setattr(torch, name, into_zeros(getattr(torch, name)))
    gather = with_spare_rows_written(gather_kernel.gather_multiply)
    patches.setattr(gather_kernel, "gather_multiply", gather)
    torch.manual_seed(0)
    for dtype, rows, channels in (
        (torch.float16, 129, 18),
        (torch.float32, 2, 6),
        (torch.half, 7, 256),
    ):
        exercise_sparse("cuda", dtype, rows, channels)
        exercise_points("cuda", rows)
        exercise_dense("cuda", dtype)
    exercise_capture("cuda")
    torch.cuda.synchronize()
