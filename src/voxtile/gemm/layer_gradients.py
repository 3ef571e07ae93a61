"""A linear layer's parameter gradients on a sparse tensor's rows, where a kernel serves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxtile.runtime import device

# cuBLAS is quicker for more weights than these, where rows are whole loads and where they are not.
MOST_ALIGNED, MOST_MISALIGNED = 2**17, 2**14


def layer_gradients(
    grad: Tensor,
    rows: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    turned: bool = False,
) -> tuple[Tensor, Tensor | None] | None:
    """grad.T @ rows, or its transpose if `turned`, viewed as `shape`, and grad's column sums.

    Each is rounded once. None where the kernel does not serve, whatever the number of rows.
    """
    chip, outputs, inputs = device.kernel_chip(grad.device), grad.shape[1], rows.shape[1]
    if chip is None or not chip.is_hopper or grad.itemsize != 2:
        return None
    if not 0 < outputs * inputs <= (MOST_MISALIGNED if (outputs | inputs) % 8 else MOST_ALIGNED):
        return None
    for_weight = grad.new_empty(shape, dtype=dtype)
    for_bias = None if bias_dtype is None else grad.new_empty(outputs, dtype=bias_dtype)
    launch = device.kernels("gemm.layer_kernel").launch
    launch(grad, rows, for_weight, for_bias, turned, chip.multiprocessors)
    return for_weight, for_bias
