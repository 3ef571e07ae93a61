"""From checked operands to a convolution's output. Every layer pays for each line here."""

import math

import torch
from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.dtypes import FLOATS
from voxtile.epilogue import Epilogue
from voxtile.gemm.ops import multiply
from voxtile.gemm.product import product
from voxtile.runtime.compiling import remembered
from voxtile.runtime.device import product_dtype
from voxtile.runtime.operator import is_watched
from voxtile.sparse.checks import check_floats, float_features, step_up
from voxtile.sparse.conv.autograd import convolve, product_along
from voxtile.sparse.conv.operator import convolve_traced
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.domain import Step
from voxtile.sparse.rulebook.traced import Route
from voxtile.sparse.tensor import SparseTensor

MAX_WEIGHT_ELEMENTS = 2**30
Window = tuple[PerAxis, PerAxis, PerAxis]  # stride, padding and dilation


def run_submanifold(
    x: SparseTensor, weight: Tensor, epilogue: Epilogue, groups: int, dilation: PerAxis
) -> SparseTensor:
    rows, domain = float_features("x", x), x.domain
    axes = len(domain.sites.grid) - 1
    kernel = checked_kernel(rows, axes, weight, groups)
    step = domain.submanifold(Geometry.centred(axes, kernel, dilation))
    return SparseTensor.on(domain, convolve_along(step, rows, weight, epilogue))


def run_strided(
    x: SparseTensor, weight: Tensor, epilogue: Epilogue, groups: int, window: Window
) -> SparseTensor:
    kernel = checked_kernel(float_features("x", x), len(x.shape), weight, groups)
    step = x.domain.coarser(Geometry.of(len(kernel), kernel, *window))
    return SparseTensor.on(step.domain, convolve_along(step, x.features, weight, epilogue))


def run_transposed(
    x: SparseTensor,
    weight: Tensor,
    epilogue: Epilogue,
    groups: int,
    window: Window,
    onto: SparseTensor | None,
    output_padding: PerAxis = 0,
) -> SparseTensor:
    kernel = checked_kernel(float_features("x", x), len(x.shape), weight, groups)
    step = step_up(x, Geometry.of(len(kernel), kernel, *window), onto, output_padding)
    return SparseTensor.on(step.domain, convolve_along(step, x.features, weight, epilogue))


def checked_kernel(features: Tensor, axes: int, weight: Tensor, groups: int) -> tuple[int, ...]:
    """The kernel size of a weight that suits the features of `x`."""
    is_alike = isinstance(weight, Tensor) and weight.dtype is features.dtype
    if not is_alike or weight.device != features.device:
        check_floats("weight", weight, features.device)
        if product_dtype(weight) != product_dtype(features):
            raise TypeError(f"weight is {weight.dtype} but x.features is {features.dtype}")
    return _kernel_size(weight.shape, axes, features.shape[1], groups)


@remembered
def _kernel_size(shape: tuple[int, ...], axes: int, channels: int, groups: int) -> tuple[int, ...]:
    shape = tuple(shape)
    if len(shape) != axes + 2 or not 0 < math.prod(shape) <= MAX_WEIGHT_ELEMENTS:
        raise ValueError(
            f"weight must be [Co, *kernel, Ci] with {axes} kernel axes "
            f"and 1 to 2**30 elements, got shape {shape}"
        )
    if not isinstance(groups, int) or groups < 1 or shape[0] % groups:
        raise ValueError(f"groups must divide the {shape[0]} output channels, got {groups!r}")
    if shape[-1] * groups != channels:
        raise ValueError(
            f"weight of shape {shape}, read as [Co, *kernel, Ci / groups] with groups={groups}, "
            f"takes {shape[-1] * groups} channels but x has {channels}"
        )
    return shape[1:-1]


def convolve_along(step: Step, rows: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
    """The output's features, for a weight that `checked_kernel` has passed."""
    book, far, to_fine = step
    bias, scale, shift, residual, mean, variance, _, _ = epilogue
    if not (bias is scale is shift is residual is mean is variance is None):
        _check_parts(epilogue, far.sites.rows, weight.shape[0], rows.device)
    if torch._C._is_any_autocast_enabled() and rows.dtype != (dtype := product_dtype(rows)):
        rows = rows.to(dtype)
    if isinstance(book, Route):
        return convolve_traced(rows, weight, book, epilogue)
    run = convolve if torch.is_grad_enabled() else product_along
    return run(rows, weight, book, to_fine, epilogue)


def multiply_rows(rows: Tensor, matrix: Tensor, epilogue: Epilogue) -> Tensor:
    """The epilogue of rows @ matrix, which needs no sites."""
    names = "features", "weight"
    if epilogue.only_biases:
        return multiply(rows, matrix, epilogue.bias, "relu" if epilogue.relu else None, True, names)
    _check_parts(epilogue, rows.shape[0], matrix.shape[1], rows.device)
    is_ready = (rows.dtype, rows.device) == (matrix.dtype, matrix.device)
    if torch.is_grad_enabled() or is_watched() or not is_ready or rows.dtype != product_dtype(rows):
        out = multiply(rows, matrix, None, None, True, names)
        return epilogue.apply(out).to(out.dtype)
    return product(rows, matrix, epilogue.contiguous(), sparse=True)


def _check_parts(epilogue: Epilogue, rows: int, outputs: int, device: torch.device) -> None:
    vector = (outputs,)
    shapes = vector, vector, vector, (rows, outputs), vector, vector
    for name, part, shape in zip(Epilogue._fields, epilogue[:6], shapes, strict=False):
        if part is not None and not (
            isinstance(part, Tensor)
            and part.dtype in FLOATS
            and part.device == device
            and part.shape == shape
        ):
            check_floats(name, part, device)
            raise ValueError(f"{name} must have shape {shape}, got {tuple(part.shape)}")
