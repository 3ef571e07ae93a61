"""The benchmark scenes, made from public scans. Voxels are in order of first appearance.

python benchmarks/scenes.py SCANS scenes.npz
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import voxtile as vt

NUSCENES_BOUNDS = (-5, -54, -54), (3, 54, 54)
NUSCENES_SHAPE = 41, 1440, 1440
MARGIN = 96  # cells beyond the largest coordinate, as Pointcept leaves


def _cells(points, voxel_size, bounds=None):
    voxels = vt.voxelize(points, voxel_size, bounds)
    first_points = voxels.members.order[voxels.members.offsets[:-1]]
    return voxels.tensor.coords[first_points.argsort(), 1:].short().numpy()


def _scaled_cells(points, side):
    return _cells(points, (points.amax(0) - points.amin(0)).max() / side * (1 + 1e-9))


def _surface(path, samples):
    import trimesh

    triangles = torch.from_numpy(np.array(trimesh.load_mesh(path).triangles))
    weights = np.random.default_rng(0).dirichlet(np.ones(3), (len(triangles), samples))
    return (torch.from_numpy(weights) @ triangles).flatten(0, 1)


def build(scans):
    nuscenes = vt.read_points(scans / "nuscenes.bin", columns=5, dtype="float16")
    kitti = vt.read_points(scans / "kitti.bin", columns=4)
    return {
        "kitti points": kitti.numpy(),
        "nuscenes points": nuscenes.numpy(),
        "kitti": _cells(kitti, 0.05),
        "nuscenes": _cells(nuscenes[:, [2, 1, 0]], (0.2, 0.075, 0.075), NUSCENES_BOUNDS),
        "office": _cells(vt.read_points(scans / "office.pcd"), 0.02),
        "bunny256": _scaled_cells(_surface(scans / "bunny.obj", 40), 256),
        "bunny64": _scaled_cells(vt.read_points(scans / "bunny.obj"), 64),
    }


def _side_by_side(cells, count):
    """`count` voxels of one scene: copies in rows of six, or those nearest to its middle voxel."""
    if count < len(cells):
        nearest = (cells - cells[len(cells) // 2]).square().sum(1).argsort(stable=True)[:count]
        return cells[nearest.sort().values] - cells[nearest].amin(0)
    places = [torch.tensor([0, *divmod(copy, 6)]) for copy in range(-(-count // len(cells)))]
    return torch.cat([cells + (cells.amax(0) + 1) * place for place in places])[:count].int()


def load(path, name, device):
    """A scene's coords, shape and batch size.

    "kitti x4" is kitti four times, as a batch. "office of 2000" is one scene of 2000 voxels.
    """
    name, _, copies = name.partition(" x")
    name, _, count = name.partition(" of ")
    cells = torch.from_numpy(np.load(path)[name]).int()
    cells = _side_by_side(cells, int(count)) if count else cells
    shape = NUSCENES_SHAPE if name == "nuscenes" else (cells.amax(0) + MARGIN).tolist()
    samples = [torch.nn.functional.pad(cells, (1, 0), value=b) for b in range(int(copies or 1))]
    return torch.cat(samples).to(device), list(shape), len(samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    scenes = build(arguments.scans)
    np.savez_compressed(arguments.out, **scenes)
    for scene, cells in scenes.items():
        print(f"{scene}: {len(cells)} rows")
