"""Train a U-Net on several GPUs, or without any on several CPU processes.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import os

import torch
import torch.distributed as dist

# DDP imports this. Imported after the group exists, it keeps gloo's threads alive, and they can
# then abort the process as it exits.
import torch.distributed.nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import voxtile as vt

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
torch.manual_seed(dist.get_rank())

network = vt.models.UNet(3, 2, stem=16, stem_kernel=3, down=[(32, 1)], up=[(16, 1)]).to(device)
if on_gpus:
    network = torch.nn.SyncBatchNorm.convert_sync_batchnorm(network)
model = DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

for step in range(20):
    # Each rank has its own number of points, which may be zero. Every rank runs every step.
    points = torch.rand(500 * ((step + dist.get_rank() + 1) % 3), 3, device=device)
    voxels = vt.voxelize(points, 1 / 16, bounds=(0, 1))
    scores = voxels.to_points(model(voxels.tensor).features)
    loss = F.cross_entropy(scores, (points[:, 2] > 0.5).long(), reduction="sum")

    # Weigh each point alike, whichever rank holds it. DDP averages the ranks' gradients.
    totals = torch.stack([loss.detach(), loss.new_tensor(len(points))])
    dist.all_reduce(totals)
    optimizer.zero_grad()
    (loss * dist.get_world_size() / totals[1].clamp(min=1)).backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {totals[0] / totals[1].clamp(min=1):.3f}")

del model  # it also holds the group
dist.destroy_process_group()
