"""A voxtile model's twin whose convolutions run on spconv, with the same weights."""

import copy
from collections.abc import Sequence
from typing import Any

import spconv.pytorch as spconv
from spconv.cppconstants import CPU_ONLY_BUILD
from torch import Tensor, nn

from voxtile.nn import SparseConv, SparseInverseConv, SparseModule, SubmanifoldConv

DEVICE_TYPE = "cpu" if CPU_ONLY_BUILD else "cuda"


class TwinTensor:
    """The part of SparseTensor's interface that models use, over spconv's tensor."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.features, self.coords = inner, inner.features, inner.indices

    @staticmethod
    def of(features: Tensor, coords: Tensor, shape: Sequence[int], batch_size: int) -> "TwinTensor":
        return TwinTensor(spconv.SparseConvTensor(features, coords, list(shape), batch_size))

    def with_features(self, features: Tensor) -> "TwinTensor":
        return TwinTensor(self.inner.replace_feature(features))


class _TwinConv(SparseModule):
    def __init__(self, ours: SubmanifoldConv | SparseConv | SparseInverseConv) -> None:
        super().__init__()
        sizes = ours.in_channels, ours.out_channels, ours.kernel_size
        if isinstance(ours, SubmanifoldConv):
            self.layer = spconv.SubMConv3d(*sizes)
        elif isinstance(ours, SparseConv):
            self.layer = spconv.SparseConv3d(*sizes, ours.stride, ours.padding)
        else:
            self.layer = spconv.SparseInverseConv3d(*sizes, indice_key=None)
        weight = ours.weight.detach()
        if self.layer.conv1x1:  # spconv reads this weight's memory as [in, out]
            weight = weight.flatten(1).T.reshape(weight.shape)
        self.layer.weight, self.layer.bias = nn.Parameter(weight), ours.bias
        self.key = f"{self.layer.subm} {ours.kernel_size}"

    def forward(self, x: TwinTensor, onto: TwinTensor | None = None) -> TwinTensor:
        # Each level has its own grid, so these keys share every rulebook that can be shared.
        self.layer.__dict__["indice_key"] = self.key, *(onto or x).inner.spatial_shape
        if CPU_ONLY_BUILD:  # it fails on a bias in evaluation mode
            self.layer.training = True
        out = self.layer(x.inner)
        x.inner.indice_dict.update(out.indice_dict)
        return TwinTensor(out)


def twin(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, SubmanifoldConv | SparseConv | SparseInverseConv):
                setattr(parent, name, _TwinConv(child))
    return model
