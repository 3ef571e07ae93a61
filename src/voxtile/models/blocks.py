"""The pieces that both networks are made of."""

import torch
from torch import nn

from voxtile.nn import Sequential, SparseModule, SubmanifoldConv
from voxtile.nn.containers import run_in_order
from voxtile.nn.fusion import is_unobserved
from voxtile.sparse.tensor import SparseTensor


def norm(channels: int) -> nn.BatchNorm1d:
    return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01)


def norm_relu(channels: int) -> tuple[nn.Module, nn.Module]:
    return norm(channels), nn.ReLU(inplace=True)


class ResidualBlock(SparseModule):
    """Two submanifold convolutions around a shortcut, which is a 1x1 one if the width changes."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__()
        self.body = Sequential(
            SubmanifoldConv(in_channels, out_channels, bias=bias),
            *norm_relu(out_channels),
            SubmanifoldConv(out_channels, out_channels, bias=bias),
            norm(out_channels),
        )
        self.shortcut = Sequential()
        if in_channels != out_channels:
            projection = SubmanifoldConv(in_channels, out_channels, 1, bias=False)
            self.shortcut = Sequential(projection, norm(out_channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        body, shortcut = self.body, self.shortcut
        if not (is_unobserved(body, Sequential) and is_unobserved(shortcut, Sequential)):
            return x.with_features(torch.relu_(body(x).features + shortcut(x).features))
        residual = (shortcut.forward(x) if len(shortcut) else x).features
        out: SparseTensor = run_in_order([*body], x, (), residual, relu=True)
        return out
