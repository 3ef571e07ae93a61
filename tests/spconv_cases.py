"""Programs that run on spconv and on voxtile.spconv alike.

As a script it runs them on the real spconv, which needs a process of its own:

python tests/spconv_cases.py RESULTS DEVICE
"""

import importlib
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from spconv_networks import networks

GRIDS = {1: (40,), 2: (13, 10), 3: (9, 8, 7), 4: (5, 4, 6, 5)}


def library(name, device="cpu"):
    def module(path):
        return importlib.import_module(f"{name}.{path}")

    views = module("tensorview") if name != "spconv" else importlib.import_module("cumm.tensorview")
    return SimpleNamespace(
        spconv=module("pytorch"),
        utils=module("utils"),
        torch_utils=module("pytorch.utils"),
        views=views,
        device=device,
    )


def scatter(shape, count=70):
    occupied = torch.randperm(2 * int(np.prod(shape)))[:count]
    return torch.stack(torch.unravel_index(occupied, (2, *shape)), 1).int()


def by_site(out):
    """Indices and features in sorted order, since spconv's own order is not defined."""
    order = np.lexsort(out.indices.cpu().numpy().T[::-1])
    order = torch.from_numpy(order).to(out.indices.device)
    return out.indices[order], out.features[order]


def train(lib, build, shape, indices=None, count=70, keeps_order=False, weights=None):
    """A seeded model's weights, output and gradients."""
    torch.manual_seed(0)
    model = build(lib.spconv)
    results = {"state": {name: value.clone() for name, value in model.state_dict().items()}}
    if weights is not None:
        model.load_state_dict(weights)
    indices = scatter(shape, count) if indices is None else torch.tensor(indices, dtype=torch.int32)
    features = torch.randn(len(indices), 4).to(lib.device).requires_grad_()
    x = lib.spconv.SparseConvTensor(features, indices.to(lib.device), np.array(shape), 2)
    out = model.to(lib.device)(x)
    if not isinstance(out, torch.Tensor):
        results["shape"] = list(out.spatial_shape)
        results["indices"], out = (out.indices, out.features) if keeps_order else by_site(out)
    (out * torch.randn(out.shape).to(lib.device)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return results | {"features": out.detach(), "input gradient": features.grad, **gradients}


def layer(name, *arguments, **keywords):
    return lambda spconv: getattr(spconv, name)(*arguments, **keywords)


def chain(*builders):
    return lambda spconv: spconv.SparseSequential(*(build(spconv) for build in builders))


def network(name, *arguments):
    return lambda spconv: getattr(networks(spconv), name)(*arguments)


def branches(join, *builders):
    def build(spconv):
        table = spconv.ConcatTable()
        for each in builders:
            table.add(each(spconv))
        return spconv.SparseSequential(table, join(spconv))

    return build


def union(spconv):
    class Union(spconv.SparseModule):
        def forward(self, tensors):
            return spconv.functional.sparse_add(*tensors)

    return Union()


def fed_forward(spconv):
    class Added(spconv.SparseModule):
        def __init__(self):
            super().__init__()
            self.conv, self.pointwise = spconv.SubMConv3d(4, 4, 3), spconv.SubMConv3d(4, 4, 1)

        def forward(self, x):
            return self.pointwise(self.conv(x, x), x).minus()

    return Added()


MODELS = {}
for n, grid in GRIDS.items():
    down = layer(f"SparseConv{n}d", 4, 6, 3, 2, 1, indice_key="down")
    back = layer(f"SparseInverseConv{n}d", 6, 5, 3, "down")
    MODELS |= {
        f"submanifold {n}d": (layer(f"SubMConv{n}d", 4, 6, 3), grid, None, 70, True),
        f"regular {n}d": (down, grid),
        f"transposed {n}d": (layer(f"SparseConvTranspose{n}d", 4, 6, 2, 2), grid),
        f"inverse {n}d": (chain(down, back), grid, None, 70, True),
        f"max pool {n}d": (layer(f"SparseMaxPool{n}d", 2), grid),
    }
CUBE, SUBM = GRIDS[3], layer("SubMConv3d", 4, 4, 3, indice_key="same")
UNDO = layer("SparseInverseConv3d", 4, 3, 2, "key")
OUTSIDE = [(0, -1, 2, 2), (0, 0, 2, 2), (0, 9, 3, 3), (1, 8, 8, 3), (1, 4, 4, 4), (0, 5000, 1, 1)]
MODELS |= {
    "ignored stride and padding": (layer("SubMConv3d", 4, 6, 5, 2, 1), CUBE),
    "dilated and anisotropic": (layer("SubMConv3d", 4, 6, (3, 1, 5), dilation=[2, 1, 1]), CUBE),
    "dilated regular": (layer("SparseConv3d", 4, 6, (2, 3, 1), (1, 2, 3), (1, 0, 0), 2), CUBE),
    "cropped transposed": (layer("SparseConvTranspose3d", 4, 6, 3, 2, 1, 2), CUBE),
    "1x1 submanifold": (layer("SubMConv3d", 4, 6, 1, padding=1), CUBE, None, 70, True),
    "1x1 regular": (layer("SparseConv3d", 4, 4, 1, bias=False), CUBE, None, 70, True),
    "1x1 transposed": (layer("SparseConvTranspose3d", 4, 6, 1), CUBE, None, 70, True),
    "1x1 strided": (layer("SparseConv3d", 4, 6, 1, 2), CUBE),
    "1x1 inverse": (
        chain(
            layer("SparseConv3d", 4, 4, 1, 2, indice_key="key"),
            layer("SparseInverseConv3d", 4, 6, 1, "key"),
        ),
        CUBE,
    ),
    "inverse of dropped rows": (
        chain(layer("SparseConv3d", 4, 4, 2, 2, indice_key="key"), SUBM, UNDO),
        CUBE,
        None,
        70,
        True,
    ),
    "inverse of a pool": (
        chain(layer("SparseMaxPool3d", 2, indice_key="key"), UNDO),
        CUBE,
        None,
        70,
        True,
    ),
    "inverse of a transposed": (
        chain(layer("SparseConvTranspose3d", 4, 4, 2, 2, indice_key="key"), UNDO),
        CUBE,
        None,
        70,
        True,
    ),
    "overlapping pool with ties": (
        chain(
            lambda _: torch.nn.Hardtanh(-1, 0.3),
            layer("SparseMaxPool3d", 3, 1, 1),
            layer("SparseMaxPool3d", 3, 2, 1),
        ),
        CUBE,
    ),
    "voxel count": (layer("SparseConv3d", 4, 6, 2, 2, record_voxel_count=True), CUBE),
    "dense": (
        chain(
            SUBM,
            layer("SparseBatchNorm", 4),
            layer("SparseReLU"),
            layer("ToDense"),
            lambda _: torch.nn.Conv3d(4, 2, 1),
        ),
        CUBE,
    ),
    "added input": (fed_forward, CUBE),
    "add table": (branches(layer("AddTable"), SUBM, SUBM), CUBE),
    "join table": (branches(layer("JoinTable"), SUBM, SUBM), CUBE),
    "sum of different sites": (
        branches(union, SUBM, layer("SparseConv3d", 4, 4, (3, 1, 1), 1, (1, 0, 0))),
        CUBE,
        None,
        70,
        True,
    ),
    "regular from outside": (layer("SparseConv3d", 4, 6, 3, 2, 1), CUBE, OUTSIDE),
    "transposed from outside": (layer("SparseConvTranspose3d", 4, 6, 4, 2, 1), CUBE, OUTSIDE),
    "pool from outside": (layer("SparseMaxPool3d", 3, 2, 1), CUBE, OUTSIDE),
    "inverse to outside": (
        chain(layer("SparseConv3d", 4, 4, 2, 2, 1, indice_key="key"), UNDO),
        CUBE,
        OUTSIDE,
        0,
        True,
    ),
    "encoder": (network("encoder", (4, 6, 8, 8)), (41, 16, 16), None, 60),
    "unet": (network("unet", 6, ((6, 1), (8, 1)), (6, 8)), (12, 12, 12), None, 150, True),
    "voxelnext": (network("voxelnext"), (8, 10, 10)),
    "ptv3": (network("ptv3"), CUBE, None, 70, True),
    "trellis": (network("trellis"), (5, 5, 5), None, 20, True),
}
# spconv's GPU build alone runs these, and it races where sites repeat.
GPU_MODELS = {"global max": (layer("SparseGlobalMaxPool"), CUBE)}
CPU_MODELS = {
    "duplicates in a regular": (
        layer("SparseConv1d", 4, 6, 3, 2),
        (9,),
        [(0, 2), (0, 3), (0, 3), (1, 4)],
    )
}


def average_pool(lib):
    """Forward only, since spconv's backward pass is wrong."""
    torch.manual_seed(0)
    x = lib.spconv.SparseConvTensor(torch.randn(70, 8).cuda(), scatter(CUBE).cuda(), CUBE, 2)
    return dict(enumerate(by_site(lib.spconv.SparseAvgPool3d(3, 2, 1)(x))))


def dense(lib):
    indices = torch.tensor([(0, 1, 1), (1, -1, 2), (0, 1, 1), (0, 2, 0)], dtype=torch.int32)
    x = lib.spconv.SparseConvTensor(torch.arange(8.0).view(4, 2) + 1, indices, [3, 4], 2)
    again = lib.spconv.SparseConvTensor.from_dense(x.dense(False))
    return {"first": x.dense(), "indices": again.indices, "features": again.features}


def voxelise(lib, axes, dtype):
    """Centimetre-rounded points lie on cell borders, where only the same division agrees."""
    points = np.random.default_rng(axes).normal(size=(3000, 5)).round(2).astype(dtype)
    sizes, low, high = [0.1, 0.16, 0.4, 1][:axes], [-2, -1, -1, -1.25], [2, 1.5, 1.3, 1.25]
    settings = {
        "vsize_xyz": sizes,
        "coors_range_xyz": np.array(low[:axes] + high[:axes], np.float32),
        "num_point_features": 5,
        "max_num_voxels": 30 if axes == 1 else 250,
        "max_num_points_per_voxel": 3,
    }
    voxeliser = lib.torch_utils.PointToVoxel(**settings)
    tensors = voxeliser.generate_voxel_with_id(torch.from_numpy(points))
    results = dict(enumerate(tensors))
    results["labels"] = lib.torch_utils.gather_features_by_pc_voxel_id(tensors[2], tensors[3], -7)
    results["facts"] = [voxeliser.grid_size, voxeliser.vsize, voxeliser.coors_range]
    voxeliser = getattr(lib.utils, f"Point2VoxelCPU{axes}d")(**settings)
    for part, array in enumerate(voxeliser.point_to_voxel(lib.views.from_numpy(points))):
        results[f"array {part}"] = torch.from_numpy(array.numpy())
    return results | {"grid": voxeliser.grid_size}


EXACT = {"dense": dense} | {
    f"voxelise {axes}d {dtype}": partial(voxelise, axes=axes, dtype=dtype)
    for axes in GRIDS
    for dtype in ("float32", "float64")
}


def models(device):
    return MODELS | (CPU_MODELS if device == "cpu" else GPU_MODELS)


def real_results(device):
    torch.set_num_threads(1)  # with more, spconv's CPU build gets some rows wrong
    lib, ours = library("spconv", device), library("voxtile.spconv")
    if device == "cpu":  # its backward pass asks for a stream
        lib.spconv.ops.get_current_stream = lambda: 0
    results = {"average pool": average_pool(lib)} if device != "cpu" else {}
    for name, (build, *rest) in models(device).items():
        weights = build(ours.spconv).state_dict()
        build(lib.spconv).load_state_dict(weights)  # the way back, which is strict
        results[name] = train(lib, build, *rest)
    return results | {f"exact {name}": case(lib) for name, case in EXACT.items()}


if __name__ == "__main__":
    torch.save(real_results(sys.argv[2]), Path(sys.argv[1]))
