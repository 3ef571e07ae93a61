"""voxtile.spconv beside spconv, on the same code, and depthwise beside full convolution.

python benchmarks/switching.py scenes.npz [layers] [voxelizers] [host] [depthwise] [others]
"""

import importlib
import statistics
from functools import partial

import numpy as np
import scenes
import torch
from report import row, run_parts
from timing import kernel_times, latencies, total, wall_time

import voxtile as vt
import voxtile.spconv.pytorch as ours
from voxtile.sparse.geometry import linear_keys

TARGETS = (
    "layers and GPU voxelizers 2x; CPU voxelizers 0.5x; at most 5 us more host time; "
    "depthwise 1x, and 3x at 256 channels"
)
# A scene, the layer, and its channels and geometry. An inverse layer undoes the same geometry.
LAYERS = [
    ("nuscenes", "SparseConv3d", 16, 32, 3, 2, 1),
    ("nuscenes x4", "SparseConv3d", 32, 64, 3, 2, 1),
    ("office", "SparseConv3d", 32, 64, 2, 2, 0),
    ("kitti", "SparseConv3d", 64, 128, 3, 2, 1),
    ("bunny64", "SparseConv3d", 256, 256, 3, 2, 1),
    ("nuscenes", "SparseInverseConv3d", 32, 16, 3, 2, 1),
    ("office", "SparseInverseConv3d", 96, 96, 2, 2, 0),
    ("kitti", "SparseInverseConv3d", 256, 128, 2, 2, 0),
    ("bunny64", "SparseConvTranspose3d", 128, 64, 2, 2, 0),
    ("office", "SparseConvTranspose3d", 32, 32, 3, 2, 1),
    ("kitti", "SparseConvTranspose3d", 64, 32, 2, 2, 0),
    ("office", "SparseMaxPool3d", 64, 64, 2, 2, 0),
    ("nuscenes x4", "SparseMaxPool3d", 32, 32, 3, 2, 1),
    ("kitti", "SparseAvgPool3d", 128, 128, 2, 2, 0),
    ("bunny256", "SparseAvgPool3d", 32, 32, 3, 2, 1),
    ("office x4", "SparseGlobalMaxPool", 64, 64),
]
# A scan, and the voxeliser's sizes, range, features, and caps on voxels and points.
VOXELIZERS = [
    ("nuscenes", (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3), 5, 160_000, 10),
    ("nuscenes", (0.2, 0.2, 8), (-51.2, -51.2, -5, 51.2, 51.2, 3), 5, 30_000, 20),
    ("kitti", (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1), 4, 40_000, 5),
]
DEPTHWISE = [
    ("nuscenes x4", 16),
    ("office", 32),
    ("kitti", 64),
    ("office", 96),
    ("bunny256", 64),
    ("nuscenes", 128),
    ("kitti", 256),
    ("office", 256),
    ("bunny256", 256),
]


def build(spconv, name, inputs, outputs, *window):
    torch.manual_seed(0)
    layer = getattr(spconv, name)
    if "Pool" in name:
        return layer(*window)
    if "Inverse" not in name:
        return layer(inputs, outputs, *window, bias=False)
    down = spconv.SparseConv3d(inputs, inputs, *window, bias=False, indice_key="down")
    return spconv.SparseSequential(down, layer(inputs, outputs, window[0], "down", bias=False))


def sorted_features(out):
    if isinstance(out, torch.Tensor):
        return out.float()
    order = linear_keys(out.indices, (out.batch_size, *out.spatial_shape)).argsort()
    return out.features[order].float()


def layer_steps(spconv, case, features, sites):
    """The result, and steps for inference and training that start from fresh coordinates."""
    evaluated, trained = (build(spconv, *case).cuda().half().train(mode) for mode in (False, True))
    leaves = [features, *trained.parameters()]

    def infer():
        with torch.no_grad():
            return evaluated(spconv.SparseConvTensor(features, *sites))

    def train():
        out = trained(spconv.SparseConvTensor(features, *sites))
        out = getattr(out, "features", out)
        torch.autograd.grad(out, leaves, out.detach())

    return sorted_features(infer()), infer, train


def layers(path):
    """An inverse layer is timed with the layer that it undoes, where spconv makes its rulebook."""
    import spconv.pytorch as theirs

    ratios = []
    for scene, *case in LAYERS:
        sites = scenes.load(path, scene, "cuda")
        features = torch.randn(len(sites[0]), case[1], device="cuda").half().requires_grad_()
        (expected, *peer), (found, *own) = (
            layer_steps(spconv, case, features, sites) for spconv in (theirs, ours)
        )
        if not (found - expected).norm() < 0.01 * expected.norm():
            raise RuntimeError(f"{case} differs from spconv")
        pairs = [latencies(pair) for pair in zip(peer, own, strict=True)]
        ratios.append([a / b for a, b in pairs])
        row(scene, *case[:3], case[3:], *(f"{a:.0f} / {b:.0f} | {a / b:.2f}x" for a, b in pairs))
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
    row("Geometric mean", *means)


def voxelizers(path):
    modules = [
        importlib.import_module(f"{name}.pytorch.utils") for name in ("spconv", "voxtile.spconv")
    ]
    for scan, *settings in VOXELIZERS:
        points = torch.from_numpy(np.load(path)[f"{scan} points"])
        cells, results = [], []
        for device in map(torch.device, [*["cuda"] * torch.cuda.is_available(), "cpu"]):
            steps = [partial(m.PointToVoxel(*settings, device), points.to(device)) for m in modules]
            results += [steps[1](), steps[0]()]
            a, b = latencies(steps, 20)
            cells.append(f"{a:.0f} / {b:.0f} | {a / b:.2f}x")
        expected = results[-1]  # on a GPU, spconv's order depends on timing
        for found in results[::2]:
            if not all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True)):
                raise RuntimeError(f"{settings} differs from spconv")
        row(scan, settings[0], *settings[3:], *cells)


def host(path):
    """Small layers with their rulebooks in place, so that the host bounds them."""
    coords, shape, _ = scenes.load(path, "bunny64", "cuda")
    features, coords = torch.randn(500, 16, device="cuda").half(), coords[:500]
    native = vt.nn.SparseMaxPool(1)(vt.SparseTensor(features, coords, shape, 1))
    given = ours.SparseConvTensor(features, coords, shape, 1)
    x = ours.SparseMaxPool3d(1)(given)
    down = ours.SparseMaxPool3d(2, indice_key="down")(x)
    coarse, subm = vt.sparse_max_pool(native, 2), vt.nn.SubmanifoldConv(16, 16)
    for name, layer, tensor, twin, *arguments in [
        ("submanifold", ours.SubMConv3d(16, 16, 3, indice_key="key"), x, subm, native),
        ("1x1", ours.SubMConv3d(16, 16, 1), x, vt.nn.SubmanifoldConv(16, 16, 1), native),
        (
            "strided",
            ours.SparseConv3d(16, 16, 2, 2, indice_key="key"),
            x,
            vt.nn.SparseConv(16, 16, 2, 2),
            native,
        ),
        (
            "transposed",
            ours.SparseConvTranspose3d(16, 16, 2, 2),
            x,
            vt.nn.SparseConvTranspose(16, 16, 2, 2),
            native,
        ),
        (
            "inverse",
            ours.SparseInverseConv3d(16, 16, 2, "down"),
            down,
            vt.nn.SparseInverseConv(16, 16, 2, 2),
            coarse,
            native,
        ),
        ("max pool", ours.SparseMaxPool3d(2), x, vt.nn.SparseMaxPool(2), native),
        ("submanifold, indices checked", ours.SubMConv3d(16, 16, 3), given, subm, native),
    ]:
        steps = partial(twin.cuda().half(), *arguments), partial(layer.cuda().half(), tensor)
        with torch.no_grad():
            rounds = [[wall_time(step, repeats=3) for step in steps] for _ in range(7)]
        a, b = map(statistics.median, zip(*rounds, strict=True))
        row(name, f"{a:.1f}", f"{b:.1f}", f"{b - a:+.1f}")


def depthwise(path):
    """Kernel times of a 3x3x3 submanifold layer in float16, as full / depthwise."""
    for scene, channels in DEPTHWISE:
        sites = scenes.load(path, scene, "cuda")
        features = torch.randn(len(sites[0]), channels, device="cuda").half().requires_grad_()
        x = vt.SparseTensor(features, *sites)
        taps = torch.randn(channels, 3, 3, 3, 1, device="cuda").half()
        diagonal = taps * torch.eye(channels).to(taps)[:, None, None, None]
        steps, outputs = [], []
        for weight, groups in (diagonal.requires_grad_(), 1), (taps.requires_grad_(), channels):
            forward = partial(vt.submanifold_conv, x, weight, groups=groups)
            outputs.append(out := forward().features)
            leaves = features, weight
            steps += [forward, partial(torch.autograd.grad, out, leaves, out, retain_graph=True)]
        torch.testing.assert_close(*outputs)
        full, full_back, own, own_back = map(total, kernel_times(steps))
        pairs = (full, own), (full_back, own_back)
        row(scene, channels, *(f"{a:.0f} / {b:.0f} | {a / b:.2f}x" for a, b in pairs))


def others(path):
    """Wall times of the operators that spconv lacks, on float16 features of 64 channels."""
    for scene in "bunny64", "kitti x4":
        coords, shape, batch_size = sites = scenes.load(path, scene, "cuda")
        features = torch.randn(len(coords), 64, device="cuda").half()
        x = vt.SparseTensor(features, *sites)
        moved = vt.SparseTensor(
            features, coords + coords.new_tensor([0, 0, 0, 1]), shape, batch_size
        )
        positions, keep = (
            coords[:, 1:] + torch.rand(len(coords), 3, device="cuda"),
            features[:, 0] > 0,
        )
        steps = {
            "sparse_add": partial(vt.sparse_add, x, moved),
            "sparse_cat": partial(vt.sparse_cat, x, moved),
            "prune": partial(vt.prune, x, keep),
            "sample_voxels": partial(vt.sample_voxels, x, positions, coords[:, 0]),
            "sparse_unpool": partial(vt.sparse_unpool, vt.sparse_max_pool(x, 2), 2, onto=x),
            "voxelize": partial(vt.voxelize, positions, 1),
            "voxelize_capped": partial(vt.voxelize_capped, positions, 1, (0, shape), 5),
        }
        for groups in 1, 2, 4, 16, 64:
            weight = features.new_ones(64, 3, 3, 3, 64 // groups)
            steps[f"{groups} groups"] = partial(vt.submanifold_conv, x, weight, groups=groups)
        times = zip(steps, latencies(steps.values()), strict=True)
        row(scene, *(f"{name} {time:.0f}" for name, time in times))


if __name__ == "__main__":
    run_parts(__doc__, TARGETS, [layers, voxelizers, host, depthwise, others], takes_scenes=True)
