"""Both reference networks on real scans, on the real spconv and on voxtile.spconv.

python tests/spconv_on_scans.py SCANS    # prints relative differences as JSON
"""

import itertools
import json
import sys
from pathlib import Path

import spconv.pytorch as real
import torch
from spconv_cases import by_site
from spconv_networks import networks

import voxtile as vt
import voxtile.spconv.pytorch as ours

# Rounding flips a few ReLUs at random, which swamps the gradients' errors. SiLU has no such kink.
PARTS = {torch.nn.ReLU: ["training", "evaluation"], torch.nn.SiLU: ["gradients"]}


def scenes(scans):
    kitti = vt.voxelize(vt.read_points(scans / "kitti.bin", columns=4), 0.05).tensor
    yield "unet", kitti, [size + 95 for size in kitti.shape]
    points = vt.read_points(scans / "nuscenes.bin", columns=5, dtype="float16")[:, [2, 1, 0]]
    nuscenes = vt.voxelize(points, (0.2, 0.075, 0.075), ((-5, -54, -54), (3, 54, 54))).tensor
    yield "encoder", nuscenes, [41, 1440, 1440]


def run(spconv, name, activation, weights, features, sites, dtype):
    """A training step's output and gradients, then the output in evaluation."""
    model = getattr(networks(spconv, activation), name)()
    model.load_state_dict(weights)
    model.to("cuda", dtype)
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm1d):
            norm.momentum = 1  # evaluation then meets activations of an ordinary size
    indices, out = by_site(model(spconv.SparseConvTensor(features.to(dtype), *sites)))
    (out * indices.sum(1, keepdim=True).double().sin().to(dtype) / 64).sum().backward()
    with torch.no_grad():
        _, evaluated = by_site(model.eval()(spconv.SparseConvTensor(features.to(dtype), *sites)))
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    return indices, {"training": out.detach(), "gradients": gradients, "evaluation": evaluated}


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


if __name__ == "__main__":
    torch.manual_seed(0)
    report = {}
    for (name, voxels, shape), activation in itertools.product(scenes(Path(sys.argv[1])), PARTS):
        coords = voxels.coords[torch.randperm(len(voxels.features))].cuda()
        weights = getattr(networks(real), name)().state_dict()
        given = name, activation, weights, torch.randn(len(coords), 4).cuda(), (coords, shape, 1)
        _, exact = run(ours, *given, torch.float64)
        for dtype in torch.float32, torch.float16:
            (sites, theirs), (indices, found) = (run(s, *given, dtype) for s in (real, ours))
            assert torch.equal(indices, sites)
            for part in PARTS[activation]:
                report[f"{name} {dtype} {part}"] = {
                    "apart": distance(found[part], theirs[part]),
                    "spconv": distance(theirs[part], exact[part]),
                    "voxtile": distance(found[part], exact[part]),
                }
    print(json.dumps(report))
