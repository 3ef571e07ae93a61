"""The base of every convolution class."""

import math
from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxtile.arguments import PerAxis, per_axis
from voxtile.epilogue import Epilogue
from voxtile.gemm.ops import multiply
from voxtile.nn.conv import checked_weight_shape, initialise
from voxtile.runtime.compiling import untraced
from voxtile.sparse.conv.ops import checked_kernel, convolve_along
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.tensor import SparseTensor
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.core import SparseConvTensor, check_tensor, native
from voxtile.spconv.pytorch.ops import get_deconv_output_size
from voxtile.spconv.pytorch.windows import Windowed
from voxtile.spconv.tensorview import Activation


class SparseConvolution(Windowed):
    """mmdetection3d patches the loader of `SparseModule`, so this class must not override it."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        act_type: Activation = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(ndim, (kernel_size, stride, padding, dilation), indice_key, algo, name)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.output_padding = list(per_axis("output_padding", output_padding, ndim))
        self.fp32_accum, self.record_voxel_count = fp32_accum, record_voxel_count
        self.act_type, self.act_alpha, self.act_beta = act_type, act_alpha, act_beta
        is_unstrided = subm or math.prod(self.stride) == 1
        self.conv1x1 = math.prod(self.kernel_size) == 1 and is_unstrided and groups == 1
        if self.conv1x1 and not subm and any(self.padding):
            raise Misuse(f"a 1x1 convolution takes no padding, got {self.padding}")
        if record_voxel_count and not (subm or inverse):
            self._count_voxels(device)
        shape = checked_weight_shape(in_channels, out_channels, self.kernel_size, groups)
        self.weight_shape = list(shape)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        bias_values = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.register_parameter("bias", bias_values)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    @untraced
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        check_tensor(input)
        if input._features.shape[1:] != (self.in_channels,):
            raise Misuse(
                f"the layer takes features [N, {self.in_channels}], "
                f"got shape {tuple(input._features.shape)}"
            )
        if self.conv1x1:
            out = self._pointwise(input)
        else:
            residual = None if add_input is None else add_input._features
            epilogue = Epilogue(self.bias, residual=residual)
            if self.subm:
                out = self._submanifold(input, epilogue)
            else:
                out = (self._inverse if self.inverse else self._regular)(input, epilogue)
        if self.act_type is not Activation.None_:
            out._features = self._activated(out._features)
        return out

    def _pointwise(self, input: SparseConvTensor) -> SparseConvTensor:
        """spconv reads this weight's memory as [Ci, Co], whatever its shape says."""
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        out = input.replace_feature(multiply(input._features, matrix, self.bias, None, True))
        if self.transposed:
            out.spatial_shape = self._transposed_shape(input, self.kernel_size)
        return out

    def _submanifold(self, input: SparseConvTensor, epilogue: Epilogue) -> SparseConvTensor:
        """spconv ignores its stride and padding."""
        placement, weight = input._placement, self.weight
        if placement.located is None and self.indice_key in input.indice_dict:
            # The key's sites are probably these, and `native` checks that they are.
            placement.located = input.indice_dict[self.indice_key].source.located
        x, _ = native(input)
        kernel = checked_kernel(x, weight, self.groups)
        step = x.domain.submanifold(Geometry.centred(self.ndim, kernel, self.dilation))
        out = input.replace_feature(convolve_along(step, x, weight, epilogue))
        self._record(input, out, None)
        return out

    def _regular(self, input: SparseConvTensor, epilogue: Epilogue) -> SparseConvTensor:
        (x, located), weight = native(input), self.weight
        geometry = self._geometry(checked_kernel(x, weight, self.groups))
        if self.transposed:
            shape = tuple(self._transposed_shape(input, geometry.kernel))
        else:
            shape = geometry.coarse_shape(located.grid[1:])
        step, geometry = self._reach(located, geometry, shape, self.transposed)
        features = convolve_along(step, x, weight, epilogue)
        return self._on_new_sites(input, features, located, step, geometry)

    def _inverse(self, input: SparseConvTensor, epilogue: Epilogue) -> SparseConvTensor:
        """Rows go back by their position, so the input's indices do not matter."""
        key, weight = self.indice_key, self.weight
        record = input.indice_dict.get(key)
        if record is None or record.way_back is None:
            raise Misuse(f"no regular convolution or pool before this one has indice_key {key!r}")
        start, end, geometry, to_fine = record.way_back
        step = start.onto(end, geometry, to_fine)
        x = SparseTensor.fitted(start, input._features)
        kernel = list(checked_kernel(x, weight, self.groups))
        if kernel != record.ksize or list(input.spatial_shape) != record.out_spatial_shape:
            raise ValueError(
                f"the layer with indice_key {key!r} had kernel_size {record.ksize} and gave shape "
                f"{record.out_spatial_shape}, but this one has {kernel} and {input.spatial_shape}"
            )
        out = input.replace_feature(convolve_along(step, x, weight, epilogue))
        out._placement, out.spatial_shape = record.source, list(record.spatial_shape)
        out.indice_dict = input.indice_dict.copy()
        return out

    def _transposed_shape(self, input: SparseConvTensor, kernel: Sequence[int]) -> list[int]:
        rest = self.stride, self.padding, self.dilation, self.output_padding
        return get_deconv_output_size(input.spatial_shape, kernel, *rest)

    def _activated(self, features: Tensor) -> Tensor:
        if self.act_type is Activation.LeakyReLU:
            return F.leaky_relu(features, self.act_alpha)
        return features.relu() if self.act_type is Activation.ReLU else features.sigmoid()

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, "
            f"bias={self.bias is not None}"
        )
