"""Sparse convolutions as modules. Each holds its parameters and calls one function."""

import math
from collections.abc import Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn

from voxtile.arguments import PerAxis, per_axis
from voxtile.epilogue import Epilogue
from voxtile.nn.containers import SparseModule
from voxtile.nn.fusion import fusable, parameter
from voxtile.runtime.compiling import traceable
from voxtile.sparse.conv.ops import Fused
from voxtile.sparse.conv.running import (
    MAX_WEIGHT_ELEMENTS,
    run_strided,
    run_submanifold,
    run_transposed,
)
from voxtile.sparse.geometry import MAX_AXES, Geometry
from voxtile.sparse.tensor import SparseTensor


class Options(TypedDict, total=False):
    groups: int
    bias: bool
    ndim: int | None  # by default the length of kernel_size, or 3 if that is one number
    device: torch.device | str | None
    dtype: torch.dtype | None


def checked_weight_shape(
    in_channels: int, out_channels: int, kernel: Sequence[int], groups: int
) -> tuple[int, ...]:
    if min(in_channels, out_channels, groups) < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"in_channels and out_channels must be positive multiples of groups, "
            f"got {in_channels}, {out_channels} and {groups}"
        )
    shape = out_channels, *kernel, in_channels // groups
    if math.prod(shape) > MAX_WEIGHT_ELEMENTS:
        raise ValueError(f"the weight would have shape {shape}, and the limit is 2**30 elements")
    return shape


def initialise(weight: Tensor, bias: Tensor | None) -> None:
    """The same distribution as in `torch.nn.Conv3d` and in spconv."""
    bound = math.prod(weight.shape[1:]) ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)


class _Convolution(SparseModule):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        groups: int = 1,
        bias: bool = True,
        ndim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if ndim is None:
            ndim = len(kernel_size) if isinstance(kernel_size, Sequence) else 3
        if not 1 <= ndim <= MAX_AXES:
            raise ValueError(f"ndim must lie in 1..{MAX_AXES}, got {ndim}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        geometry = Geometry.of(ndim, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = geometry
        shape = checked_weight_shape(in_channels, out_channels, self.kernel_size, groups)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise(self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, "
            f"groups={self.groups}, bias={self.bias is not None}"
        )


class SubmanifoldConv(_Convolution):
    """`submanifold_conv`: the output has the input's sites."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        *,
        dilation: PerAxis = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, dilation=dilation, **options)
        self.padding = Geometry.centred(len(self.stride), kernel_size, dilation).padding

    @fusable
    @traceable
    def forward(self, x: SparseTensor, **fused: Unpack[Fused]) -> SparseTensor:
        return self.forward_with(Epilogue(self.bias, **fused), x)

    def forward_with(self, epilogue: Epilogue, x: SparseTensor) -> SparseTensor:
        return run_submanifold(x, parameter(self, "weight"), epilogue, self.groups, self.dilation)


class SparseConv(_Convolution):
    """`sparse_conv`: the output has every site that an input reaches."""

    @fusable
    @traceable
    def forward(self, x: SparseTensor, **fused: Unpack[Fused]) -> SparseTensor:
        return self.forward_with(Epilogue(self.bias, **fused), x)

    def forward_with(self, epilogue: Epilogue, x: SparseTensor) -> SparseTensor:
        window = self.stride, self.padding, self.dilation
        return run_strided(x, self.weight, epilogue, self.groups, window)


class SparseConvTranspose(_Convolution):
    """`sparse_conv_transpose`: the output has every site that an input reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        output_padding: PerAxis = 0,
        **options: Unpack[Options],
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, **options)
        self.output_padding = per_axis("output_padding", output_padding, len(self.stride))

    @fusable
    @traceable
    def forward(self, x: SparseTensor, **fused: Unpack[Fused]) -> SparseTensor:
        return self.forward_with(Epilogue(self.bias, **fused), x)

    def forward_with(self, epilogue: Epilogue, x: SparseTensor) -> SparseTensor:
        window = self.stride, self.padding, self.dilation
        return run_transposed(
            x, self.weight, epilogue, self.groups, window, None, self.output_padding
        )


class SparseInverseConv(_Convolution):
    """Returns to the sites of `onto`, which a `SparseConv` of the same geometry started from."""

    @fusable
    @traceable
    def forward(self, x: SparseTensor, onto: SparseTensor, **fused: Unpack[Fused]) -> SparseTensor:
        return self.forward_with(Epilogue(self.bias, **fused), x, onto)

    def forward_with(self, epilogue: Epilogue, x: SparseTensor, onto: SparseTensor) -> SparseTensor:
        window = self.stride, self.padding, self.dilation
        return run_transposed(x, self.weight, epilogue, self.groups, window, onto)
