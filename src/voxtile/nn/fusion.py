"""Run a convolution with the BatchNorm1d and ReLU after it, wherever no one could tell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules_base

from voxtile.epilogue import Epilogue
from voxtile.nn.dense import ReLU
from voxtile.runtime import device
from voxtile.runtime.compiling import traceable
from voxtile.runtime.operator import is_transformed, is_watched
from voxtile.sparse.norm.autograd import normalise

# Exact types, since a subclass may compute anything.
NORMS: set[type] = {nn.BatchNorm1d}
RELUS: set[type] = {nn.ReLU, ReLU}
_FORWARDS: list[Callable[..., Any]] = []
_NORM_FORWARD, _RELU_FORWARD = nn.BatchNorm1d.forward, nn.ReLU.forward


def fusable[Forward: Callable[..., Any]](forward: Forward) -> Forward:
    """Marks a convolution's `forward`. Its class's `forward_with` also takes an epilogue."""
    _FORWARDS.append(forward)
    return forward


def is_convolution(module: nn.Module) -> bool:
    return type(module).forward in _FORWARDS


def parameter(module: nn.Module, name: str) -> Any:
    """As `getattr`, which takes a module five times as long."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def _are_all_observed() -> bool:
    return bool(
        modules_base._global_forward_hooks
        or modules_base._global_forward_pre_hooks
        or modules_base._global_backward_hooks
        or modules_base._global_backward_pre_hooks
        or nn.BatchNorm1d.forward is not _NORM_FORWARD
        or nn.ReLU.forward is not _RELU_FORWARD
    )


def _is_observed(module: nn.Module) -> bool:
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or "_compiled_call_impl" in own
    )


def is_unobserved(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would do nothing but run `kind.forward`."""
    return type(module) is kind and not (_is_observed(module) or _are_all_observed())


def _suits_kernels(rows: Tensor, residual: Tensor | None, parts: tuple[Any, ...]) -> bool:
    """Otherwise PyTorch's modules run, and raise their own errors."""
    place, shape = rows.device, rows.shape
    if shape[0] < 2 or is_transformed():
        return False
    if residual is not None and (residual.shape != shape or residual.device != place):
        return False
    vector = (shape[1],)
    for part in parts[:4]:
        if part is not None and not (
            part.shape == vector and part.device == place and part.is_contiguous()
        ):
            return False
    return parts[4] is None or parts[4].device == place


@traceable
def run_fused(
    modules: list[Any],
    place: int,
    inputs: tuple[Any, ...],
    residual: Tensor | None = None,
    relu: bool = False,
) -> tuple[Any, int, bool] | None:
    """Run the convolution at `place` with what follows it, or return None.

    Gives the output, the place of the next module, and whether the output ends the list and
    includes the `residual` and `relu` that come after that.
    """
    conv, rows, count = modules[place], getattr(inputs[0], "_features", None), len(modules)
    if rows is None or rows.dtype is torch.float64 or _is_observed(conv) or _are_all_observed():
        return None
    if type(conv).__call__ is not nn.Module.__call__:
        return None
    has_kernels = is_dynamo_compiling() or device.kernel_chip(rows.device) is not None
    if not has_kernels and torch.is_grad_enabled():
        return None
    norm, end = None, place + 1
    if end < count and type(modules[end]) in NORMS and not _is_observed(modules[end]):
        norm, end = modules[end], end + 1
    # A residual in another dtype would change the result's.
    is_last = end == count and (residual is None or residual.dtype is device.product_dtype(rows))
    if not is_last:
        relu = end < count and type(modules[end]) in RELUS and not _is_observed(modules[end])
        residual, end = None, end + relu
    bias = parameter(conv, "bias")
    if norm is None:
        return (
            conv.forward_with(Epilogue(bias, residual=residual, relu=relu), *inputs),
            end,
            is_last,
        )

    own, kept = norm._parameters, norm._buffers
    if len(own) != 2 or len(kept) != 3:  # some were moved, as DataParallel does
        return None
    scale, shift = own["weight"], own["bias"]
    mean, variance = kept["running_mean"], kept["running_var"]
    if not norm.training:
        if mean is None or variance is None or torch.is_grad_enabled():
            return None
        epilogue = Epilogue(bias, scale, shift, residual, mean, variance, norm.eps, relu)
        return conv.forward_with(epilogue, *inputs), end, is_last
    if norm.momentum is None or not has_kernels or is_watched():
        return None
    out, running = (
        conv.forward_with(Epilogue(bias), *inputs),
        (mean, variance, kept["num_batches_tracked"]),
    )
    if not _suits_kernels(out._features, residual, (scale, shift, *running)):
        out._features = _NORM_FORWARD(norm, out._features)
        return out, place + 2, False
    updates = *(running if norm.track_running_stats else (None,) * 3), float(norm.momentum)
    out._features = normalise(
        out._features, scale, shift, residual, (updates, float(norm.eps), relu)
    )
    return out, end, is_last
