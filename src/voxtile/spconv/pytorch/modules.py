"""Containers, and PyTorch's row-wise modules made to take sparse tensors."""

import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from voxtile.nn.fusion import NORMS, RELUS, is_convolution, run_fused
from voxtile.spconv.pytorch.core import SparseConvTensor


class SparseModule(nn.Module):
    """Base of the modules that `SparseSequential` gives the whole tensor."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""


class SparseSequential(SparseModule):
    """Runs modules in order. A plain one acts on the features, even if they have no rows."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        named = args[0].items() if is_named else ((str(i), each) for i, each in enumerate(args))
        for name, module in [*named, *kwargs.items()]:
            if name in self._modules:
                raise ValueError(f"two modules are named {name!r}")
            self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[operator.index(index)]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and str(len(self)) in self._modules:
            raise KeyError(f"a module is already named {str(len(self))!r}")
        self.add_module(str(len(self)) if name is None else name, module)

    def forward(self, input: Any) -> Any:
        modules: list[Any]
        modules, place = list(self._modules.values()), 0
        while place < len(modules):
            module = modules[place]
            if is_convolution(module) and (fused := run_fused(modules, place, (input,))):
                input, place, _ = fused
            elif isinstance(input, SparseConvTensor) and not is_spconv_module(module):
                input, place = input.replace_feature(module(input.features)), place + 1
            else:
                input, place = module(input), place + 1
        return input


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


NORMS.add(SparseBatchNorm)
RELUS.add(SparseReLU)


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: nn.Module) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, each in module.named_modules():
        if isinstance(each, SparseModule):
            each._sparse_unique_name = name
