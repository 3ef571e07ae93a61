"""Under torchrun: two ranks must get the gradients that one process gets from both their inputs.

On a GPU, which the ranks share, the norms are SyncBatchNorm.
"""

import copy
import gc
import itertools
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group exists: see examples/train_distributed.py
from oracle import random_coords
from spconv_networks import networks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import voxtile as vt
import voxtile.spconv.pytorch as spconv

SHAPE = 8, 8, 8


def native():
    depthwise = vt.nn.SubmanifoldConv(8, 8, groups=8)
    unet = vt.models.UNet(4, 8, stem=8, stem_kernel=3, down=[(8, 1)], up=[(8, 1)])
    return vt.nn.Sequential(unet, depthwise, vt.nn.SparseMaxPool(2)), vt.SparseTensor


def through_spconv():
    return networks(spconv).unet(8, ((8, 1),), (8,)), spconv.SparseConvTensor


def backward(model, tensor, samples, share):
    features, coords = (torch.cat(parts) for parts in zip(*samples, strict=True))
    (model(tensor(features, coords, SHAPE, 2)).features.square().sum() * share).backward()


def compare(build, counts, device):
    torch.manual_seed(0)
    alone, tensor = build()
    alone, samples = alone.to(device), []
    for rank, count in enumerate(counts):
        coords = random_coords(count, SHAPE, 1) + torch.tensor([rank, 0, 0, 0])
        samples.append((torch.randn(count, 4, device=device), coords.to(device)))
    is_synced, shared = device == "cuda", copy.deepcopy(alone)
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(shared) if is_synced else shared
    parallel = DistributedDataParallel(shared)
    for _ in range(2):  # DDP reports a parameter without a gradient on the next step
        backward(parallel, tensor, [samples[dist.get_rank()]], 1)
        for batch in [samples] if is_synced else [[sample] for sample in samples]:
            backward(alone, tensor, batch, 1 / 2)
    scale = max(float(parameter.grad.abs().max()) for parameter in alone.parameters())
    for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-5 * scale)
    if is_synced:
        torch.testing.assert_close(list(shared.buffers()), list(alone.buffers()))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for build, counts in itertools.product([native, through_spconv], [(40, 150), (0, 90), (90, 0)]):
        compare(build, counts, sys.argv[1])
        print("agreed", flush=True)
    gc.collect()  # no DDP wrapper may outlive the group
    dist.destroy_process_group()
