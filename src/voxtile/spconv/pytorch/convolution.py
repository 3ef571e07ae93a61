"""The base of every convolution class."""

import math
from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxtile.arguments import PerAxis, per_axis
from voxtile.dtypes import FLOATS
from voxtile.epilogue import Epilogue
from voxtile.nn.conv import checked_weight_shape, initialise
from voxtile.nn.fusion import fusable, parameter
from voxtile.runtime.compiling import untraced
from voxtile.sparse.checks import check_floats
from voxtile.sparse.conv.running import checked_kernel, convolve_along, multiply_rows
from voxtile.sparse.tensor import check_features
from voxtile.spconv.core import ConvAlgo
from voxtile.spconv.errors import Misuse
from voxtile.spconv.pytorch.core import SparseConvTensor, check_tensor, locate
from voxtile.spconv.pytorch.ops import extra_cells, get_deconv_output_size
from voxtile.spconv.pytorch.windows import Windowed
from voxtile.spconv.tensorview import Activation

NO_ACTIVATION = Activation.None_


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
        act_type: Activation = NO_ACTIVATION,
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

    @fusable
    @untraced
    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        residual = None if add_input is None or self.conv1x1 else add_input._features
        out = self._convolve(Epilogue(parameter(self, "bias"), None, None, residual), input)
        if self.act_type is not NO_ACTIVATION:
            out._features = self._activated(out._features)
        return out

    @untraced
    def forward_with(self, epilogue: Epilogue, input: SparseConvTensor) -> SparseConvTensor:
        if self.act_type is NO_ACTIVATION:
            return self._convolve(epilogue, input)
        out = self.forward(input)
        out._features = epilogue._replace(bias=None).apply(out._features).to(out._features.dtype)
        return out

    def _convolve(self, epilogue: Epilogue, input: SparseConvTensor) -> SparseConvTensor:
        if not isinstance(input, SparseConvTensor):
            check_tensor(input)
        rows, weight = input._features, parameter(self, "weight")
        shape = rows.shape
        if len(shape) != 2 or shape[1] != self.in_channels:
            raise Misuse(f"the layer takes features [N, {self.in_channels}], got {tuple(shape)}")
        if self.conv1x1:
            return self._pointwise(input, weight, epilogue)
        if rows.dtype not in FLOATS:
            check_floats("features", rows)
        kernel = checked_kernel(rows, len(input.spatial_shape), weight, self.groups)
        if self.inverse:
            return self._inverse(input, kernel, weight, epilogue)
        return self._windows(input, kernel, weight, epilogue)

    def _pointwise(
        self, input: SparseConvTensor, weight: Tensor, epilogue: Epilogue
    ) -> SparseConvTensor:
        """spconv reads this weight's memory as [Ci, Co], whatever its shape says."""
        matrix = weight.reshape(self.in_channels, self.out_channels)
        out = input.replace_feature(multiply_rows(input._features, matrix, epilogue))
        if self.transposed:
            window = self.kernel_size, self.stride, self.padding, self.dilation
            out.spatial_shape = get_deconv_output_size(
                out.spatial_shape, *window, self.output_padding
            )
        return out

    def _windows(
        self, input: SparseConvTensor, kernel: tuple[int, ...], weight: Tensor, epilogue: Epilogue
    ) -> SparseConvTensor:
        placement = input._placement
        if placement.located is None and self.indice_key in input.indice_dict:
            # The key's sites are probably these, and `locate` checks that they are.
            placement.located = input.indice_dict[self.indice_key].near
        located, geometry = locate(input), self._geometry(kernel)
        if self.subm:
            step = located.domain.submanifold(geometry)
        elif self.transposed:
            step = located.reach(geometry, extra_cells(geometry, self.output_padding))
        else:
            step = located.reach(geometry)
        features = convolve_along(step, input._features, weight, epilogue)
        return self._output(input, features, located, step, geometry)

    def _inverse(
        self, input: SparseConvTensor, kernel: tuple[int, ...], weight: Tensor, epilogue: Epilogue
    ) -> SparseConvTensor:
        """Rows go back by their position, so the input's indices do not matter."""
        key = self.indice_key
        record = input.indice_dict.get(key)
        if record is None or record.is_subm:
            raise Misuse(f"no regular convolution or pool before this one has indice_key {key!r}")
        check_features(input._features, record.far.sites)
        if list(kernel) != record.ksize or list(input.spatial_shape) != record.out_spatial_shape:
            raise ValueError(
                f"the layer with indice_key {key!r} had kernel_size {record.ksize} and gave shape "
                f"{record.out_spatial_shape}, but this one has {kernel} and {input.spatial_shape}"
            )
        features = convolve_along(record.step_back(), input._features, weight, epilogue)
        out = input.replace_feature(features)
        out._placement, out.spatial_shape = record.source, record.spatial_shape
        out.indice_dict = input.indice_dict.copy()
        return out

    def _activated(self, features: Tensor) -> Tensor:
        if self.act_type is Activation.LeakyReLU:
            return F.leaky_relu(features, self.act_alpha)
        return features.relu() if self.act_type is Activation.ReLU else features.sigmoid()

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, "
            f"bias={self.bias is not None}"
        )
