"""`voxtile demo`: train a small U-Net, score it on points it never saw, and draw the result."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from voxtile.cli.occupancy import describe
from voxtile.cli.picture import draw
from voxtile.cli.street import street_task
from voxtile.cli.survey import survey_task
from voxtile.cli.task import Cloud, Task
from voxtile.models import UNet
from voxtile.sparse.voxelize import voxelize

DOWN, UP = ((16, 1), (32, 1), (32, 1)), ((32, 1), (16, 1), (16, 1))


class Segmenter(nn.Module):
    """Scores each point from its voxel's U-Net features and its own."""

    def __init__(self, features: int, classes: int, voxel_size: float) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.unet = UNet(features, 16, stem=16, stem_kernel=3, down=DOWN, up=UP)
        self.head = nn.Sequential(nn.Linear(16 + features, 32), nn.ReLU(), nn.Linear(32, classes))
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = 0.1  # the running statistics have few steps to settle

    def forward(self, cloud: Cloud) -> Tensor:
        # Room around the points keeps halving from cutting any off, or leaving a single voxel.
        margin = self.voxel_size * 2 ** len(DOWN)
        bounds = cloud.positions.amin(0) - margin, cloud.positions.amax(0) + margin
        device = next(self.parameters()).device
        positions, features = cloud.positions.to(device), cloud.features.to(device)
        voxels = voxelize(positions, self.voxel_size, bounds, features=features)
        context = voxels.to_points(self.unet(voxels.tensor).features)
        scores: Tensor = self.head(torch.cat([context, features], dim=1))
        return scores


def _train(model: Segmenter, task: Task, steps: int) -> Tensor:
    """Returns how many points of each class the model saw."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=max(steps, 10))
    seen = torch.zeros(len(task.classes))
    progress = tqdm(range(steps), "training", unit="step")
    for _ in progress:
        cloud = task.sample()
        seen += cloud.labels.bincount(minlength=len(seen))
        scores = model(cloud)
        weights = (seen + 1).rsqrt()  # rare classes count in the mean IoU as much as common ones
        loss = F.cross_entropy(scores, cloud.labels.to(scores.device), weights.to(scores.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return seen


def scores(truth: Tensor, guess: Tensor, classes: list[str]) -> dict[str, float]:
    """The IoU of each class that occurs in `truth`, their mean, and the share of right points."""
    count = len(classes)
    confusion = (truth * count + guess).bincount(minlength=count**2).view(count, count)
    right, actual = confusion.diag(), confusion.sum(1)
    iou = right / (actual + confusion.sum(0) - right)
    table = {classes[label]: float(iou[label]) for label in range(count) if actual[label]}
    overall = {"mean IoU": iou[actual > 0].mean(), "accuracy": right.sum() / len(truth)}
    return table | {name: float(value) for name, value in overall.items()}


def demo(
    scan: Path | None, voxel_size: float | None, steps: int, out: Path, device: torch.device
) -> None:
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        raise ValueError(f"--out must name a .png file in a folder that exists, got {out}")
    task = street_task(voxel_size) if scan is None else survey_task(scan, voxel_size)
    example = task.held_out[0].positions
    counts = describe(len(example), voxelize(example, task.voxel_size).tensor, task.voxel_size)
    print(f"Training on {task.description}.\nOn {device}. One cloud has {counts}")
    features = task.held_out[0].features.shape[1]
    model = Segmenter(features, len(task.classes), task.voxel_size).to(device)
    commonest = int(_train(model, task, steps).argmax())

    with torch.inference_mode():
        guess = torch.cat([model.eval()(cloud).argmax(1).cpu() for cloud in task.held_out])
    positions, _, truth = (torch.cat(parts) for parts in zip(*task.held_out, strict=True))
    baseline = scores(truth, torch.full_like(truth, commonest), task.classes)
    print(f"\n{'IoU':<18}  U-Net  always {task.classes[commonest]}")
    for name, value in scores(truth, guess, task.classes).items():
        print(f"{name:<18}  {value:5.3f}  {baseline[name]:5.3f}")
    draw(out, positions, truth, guess, task.classes)
    print(f"\nWrote {out}")
