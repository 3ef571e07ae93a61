"""Modules that take or give lists of tensors."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.core import SparseConvTensor
from voxtile.spconv.pytorch.functional import sparse_add
from voxtile.spconv.pytorch.modules import SparseModule


def _aligned_features(tensors: Sequence[SparseConvTensor]) -> list[Tensor]:
    sizes = [(len(x.features), x.batch_size, *x.spatial_shape) for x in tensors]
    if not sizes or any(each != sizes[0] for each in sizes):
        raise Misuse(f"the tensors must agree in rows, batch_size and spatial_shape, got {sizes}")
    return [x.features for x in tensors]


class JoinTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return input[0].replace_feature(torch.cat(_aligned_features(input), dim=1))


class AddTable(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        features = _aligned_features(input)
        widths = [each.shape[1] for each in features]
        if len(set(widths)) > 1:
            raise Misuse(f"the tensors must have equally many channels, got {widths}")
        return input[0].replace_feature(reduce(operator.add, features))


class AddTableMisaligned(SparseModule):
    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class ConcatTable(SparseModule):
    """Gives each of its modules the same input."""

    def add(self, module: nn.Module) -> Self:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
