"""PyTorch's own ways to train at scale: several ranks, and activation checkpointing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import random_tensor
from torch.utils.checkpoint import checkpoint

import voxtile as vt
import voxtile.spconv.pytorch as spconv

ROOT = Path(__file__).parent.parent


def torchrun(script, *arguments):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launcher.split(), ROOT / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[:6000]
    return result.stdout


def test_two_ranks_match_one_process(device):
    assert torchrun("tests/two_ranks.py", device.type).count("agreed") == 12


def test_example_learns():
    losses = [
        float(line.split()[-1])
        for line in torchrun("examples/train_distributed.py").splitlines()
        if "loss" in line
    ]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("interface", ["native", "spconv"])
def test_checkpointing(backend, interface, reentrant):
    x = random_tensor(30, (4, 4, 4), 4, backend.device, duplicates=2)
    if interface == "native":
        layers = (
            vt.nn.SubmanifoldConv(4, 4, groups=4),
            vt.nn.SparseConv(4, 4, 2),
            vt.nn.SparseMaxPool(2),
        )
        model, wrap = vt.nn.Sequential(*layers), x.with_features
    else:
        down = spconv.SparseConv3d(4, 4, 2, 2, indice_key="key"), spconv.SparseMaxPool3d(1)
        model = spconv.SparseSequential(*down, spconv.SparseInverseConv3d(4, 4, 2, "key"))
        wrap = spconv.SparseConvTensor(x.features, x.coords, x.shape, 1).replace_feature
    leaves = [x.features.requires_grad_(), *model.to(backend.device).parameters()]

    def run(features):
        return model(wrap(features)).features

    expected = torch.autograd.grad(run(x.features).square().sum(), leaves)
    if reentrant:
        out = checkpoint(run, x.features, use_reentrant=True)
    else:
        out = checkpoint(model, wrap(x.features), use_reentrant=False).features
    out.square().sum().backward()
    assert all(map(torch.equal, [leaf.grad for leaf in leaves], expected))
