"""Pooling over windows and over samples."""

from collections.abc import Hashable

import torch.nn.functional as F
from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.runtime.compiling import untraced
from voxtile.sparse.checks import check_floats
from voxtile.sparse.pool import global_pool, pool_along
from voxtile.sparse.segments import Reduction
from voxtile.sparse.tensor import SparseTensor
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.pytorch.core import SparseConvTensor, check_tensor, locate, native
from voxtile.spconv.pytorch.modules import SparseModule
from voxtile.spconv.pytorch.windows import Windowed


class _Pool(Windowed):
    reduction: Reduction

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        super().__init__(self.ndim, window, indice_key, algo, name)
        self.record_voxel_count = record_voxel_count
        if record_voxel_count:
            self._count_voxels()

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input)
        located, rows = locate(input), input._features
        check_floats("features", rows)
        if len(input.spatial_shape) != self.ndim:
            raise ValueError(f"the pool has {self.ndim} axes, but input has {input.spatial_shape}")
        geometry = self._geometry(self.kernel_size)
        step = located.reach(geometry)
        # spconv's maximum starts from zero, and gives each tie the whole gradient.
        from_zero = self.reduction == "max"
        features = pool_along(step, located.domain, rows, self.reduction, from_zero, share=False)
        return self._output(input, features, located, step, geometry)


class _MaxPool(_Pool):
    reduction = "max"


class _AvgPool(_Pool):
    reduction = "mean"


class _GlobalPool(SparseModule):
    reduction: Reduction

    @untraced
    def forward(self, input: SparseConvTensor) -> Tensor:
        x, located = native(input)
        if located.shift:  # only the sample matters, however far a site lies outside the grid
            samples, batch_size = located.coords[:, :1], located.grid[0]
            kept = ((samples >= 0) & (samples < batch_size))[:, 0]
            x = SparseTensor(x.features[kept], F.pad(samples[kept], (0, 1)), (1,), batch_size)
        return global_pool(x, self.reduction)


class SparseGlobalMaxPool(_GlobalPool):
    reduction = "max"


class SparseGlobalAvgPool(_GlobalPool):
    reduction = "mean"


class SparseMaxPool1d(_MaxPool):
    ndim = 1


class SparseMaxPool2d(_MaxPool):
    ndim = 2


class SparseMaxPool3d(_MaxPool):
    ndim = 3


class SparseMaxPool4d(_MaxPool):
    ndim = 4


class SparseAvgPool1d(_AvgPool):
    ndim = 1


class SparseAvgPool2d(_AvgPool):
    ndim = 2


class SparseAvgPool3d(_AvgPool):
    ndim = 3


class SparseAvgPool4d(_AvgPool):
    ndim = 4
