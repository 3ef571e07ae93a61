"""Mixing sparse modules with PyTorch's own."""

from typing import Any

from torch import Tensor, nn


class SparseModule(nn.Module):
    """Base of the modules that take a SparseTensor. `Sequential` gives others its features."""


class Sequential(SparseModule, nn.Sequential):
    """Runs modules in order. A plain one, such as BatchNorm1d or ReLU, acts on the features."""

    def forward(self, x: Any) -> Any:
        for module in self:
            if isinstance(module, SparseModule) or isinstance(x, Tensor):
                x = module(x)
            else:
                x = x.with_features(module(x.features))
        return x
