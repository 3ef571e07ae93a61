"""A U-Net that labels every voxel."""

from collections.abc import Sequence

import torch
from torch import nn

from voxtile.models.blocks import ResidualBlock, norm_relu
from voxtile.nn import Sequential, SparseConv, SparseInverseConv, SparseModule, SubmanifoldConv
from voxtile.nn.containers import run_in_order
from voxtile.nn.fusion import is_unobserved
from voxtile.sparse.tensor import SparseTensor


def _down(in_channels: int, out_channels: int, blocks: int) -> Sequential:
    return Sequential(
        SparseConv(in_channels, out_channels, 2, stride=2, bias=False),
        *norm_relu(out_channels),
        *(ResidualBlock(out_channels, out_channels) for _ in range(blocks)),
    )


class _Up(SparseModule):
    def __init__(self, in_channels: int, skipped: int, out_channels: int, blocks: int) -> None:
        super().__init__()
        self.inverse = SparseInverseConv(in_channels, out_channels, 2, stride=2, bias=False)
        self.activate = Sequential(*norm_relu(out_channels))
        self.blocks = Sequential(
            ResidualBlock(out_channels + skipped, out_channels),
            *(ResidualBlock(out_channels, out_channels) for _ in range(blocks - 1)),
        )

    def forward(self, x: SparseTensor, skip: SparseTensor) -> SparseTensor:
        if is_unobserved(self.activate, Sequential):
            x = run_in_order([self.inverse, *self.activate], x, (skip,))
        else:
            x = self.activate(self.inverse(x, skip))
        out: SparseTensor = self.blocks(x.with_features(torch.cat([x.features, skip.features], 1)))
        return out


class UNet(SparseModule):
    """By default the layers of Pointcept's SpUNet: 60 convolutions and 39.2 M parameters.

    `down` and `up` give each level's (channels, residual blocks), in the order that they run.
    The output holds each input row's class scores. Each level halves the grid and rounds down, so
    a shape that is a multiple of 2 ** len(down) lets the last voxels reach every level.
    """

    def __init__(
        self,
        in_channels: int = 4,
        classes: int = 20,
        *,
        stem: int = 32,
        stem_kernel: int = 5,
        down: Sequence[tuple[int, int]] = ((32, 2), (64, 3), (128, 4), (256, 6)),
        up: Sequence[tuple[int, int]] = ((256, 2), (128, 2), (96, 2), (96, 2)),
    ) -> None:
        super().__init__()
        if len(down) != len(up):
            raise ValueError(f"down has {len(down)} levels but up has {len(up)}")
        self.stem = Sequential(
            SubmanifoldConv(in_channels, stem, stem_kernel, bias=False), *norm_relu(stem)
        )
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        width, skipped = stem, []
        for channels, blocks in down:
            self.down.append(_down(width, channels, blocks))
            skipped.append(width)
            width = channels
        for channels, blocks in up:
            self.up.append(_Up(width, skipped.pop(), channels, blocks))
            width = channels
        self.classifier = SubmanifoldConv(width, classes, 1)

    def forward(self, x: SparseTensor) -> SparseTensor:
        x, skips = self.stem(x), []
        for level in self.down:
            skips.append(x)
            x = level(x)
        for level in self.up:
            x = level(x, skips.pop())
        out: SparseTensor = self.classifier(x)
        return out
