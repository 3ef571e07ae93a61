"""Pooling as modules. They take any number of axes."""

from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.nn.containers import SparseModule
from voxtile.sparse import pool
from voxtile.sparse.segments import Reduction
from voxtile.sparse.tensor import SparseTensor


class _Windows(SparseModule):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.padding, self.dilation = kernel_size, padding, dilation
        self.stride = kernel_size if stride is None else stride

    def _geometry(self) -> tuple[PerAxis, PerAxis, PerAxis, PerAxis]:
        return self.kernel_size, self.stride, self.padding, self.dilation

    def extra_repr(self) -> str:
        return "kernel_size={}, stride={}, padding={}, dilation={}".format(*self._geometry())


class SparseMaxPool(_Windows):
    """`sparse_max_pool`."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return pool.sparse_max_pool(x, *self._geometry())


class SparseAvgPool(_Windows):
    """`sparse_avg_pool`."""

    def forward(self, x: SparseTensor) -> SparseTensor:
        return pool.sparse_avg_pool(x, *self._geometry())


class SparseUnpool(_Windows):
    """`sparse_unpool`: to the sites of `onto`, or without it to every site in the windows."""

    def forward(self, x: SparseTensor, onto: SparseTensor | None = None) -> SparseTensor:
        return pool.sparse_unpool(x, *self._geometry(), onto=onto)


class GlobalPool(SparseModule):
    """`global_pool`, whose result is a plain tensor [B, C]."""

    def __init__(self, reduce: Reduction = "mean") -> None:
        super().__init__()
        self.reduce = reduce

    def forward(self, x: SparseTensor) -> Tensor:
        return pool.global_pool(x, self.reduce)

    def extra_repr(self) -> str:
        return repr(self.reduce)
