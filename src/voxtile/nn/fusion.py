"""Run a convolution with the BatchNorm1d and ReLU after it, wherever no one could tell."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules_base

from voxtile.epilogue import Epilogue
from voxtile.nn.dense import ReLU
from voxtile.runtime import device
from voxtile.runtime.compiling import traceable
from voxtile.runtime.operator import is_plain, is_transformed, is_watched
from voxtile.sparse.norm.autograd import normalise

Forward = TypeVar("Forward", bound=Callable[..., Any])

# Exact types, since a subclass may compute anything.
NORMS: set[type] = {nn.BatchNorm1d}
RELUS: set[type] = {nn.ReLU, ReLU}
_FORWARDS: list[Callable[..., Any]] = []
_TORCH_FORWARDS = nn.BatchNorm1d.forward, nn.ReLU.forward


def takes_fused(forward: Forward) -> Forward:
    """Marks a convolution's `forward` as one that takes the keywords of `Fused`."""
    _FORWARDS.append(forward)
    return forward


def is_unobserved(module: nn.Module, kind: type | None = None) -> bool:
    """Whether calling the module would only run its class's `forward`, and it is of this `kind`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules_base._global_forward_hooks
        or modules_base._global_forward_pre_hooks
        or modules_base._global_backward_hooks
        or modules_base._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
        or (kind is not None and type(module) is not kind)
    )


def _follows(modules: list[Any], place: int, kinds: set[type]) -> bool:
    return place < len(modules) and type(modules[place]) in kinds and is_unobserved(modules[place])


def _norm_parts(norm: nn.BatchNorm1d) -> tuple[Any, ...] | None:
    """Its weight, bias and buffers, if they are where a BatchNorm1d keeps them."""
    own, kept = norm._parameters, norm._buffers
    try:
        running = kept["running_mean"], kept["running_var"], kept["num_batches_tracked"]
        return own["weight"], own["bias"], *running
    except KeyError:
        return None


def _suits_kernels(rows: Tensor, residual: Tensor | None, parts: tuple[Any, ...]) -> bool:
    """Otherwise PyTorch's modules run, and raise their own errors."""
    place, shape = rows.device, rows.shape
    if shape[0] < 2 or is_transformed() or not is_plain(rows):
        return False
    if residual is not None and (residual.shape, residual.device) != (shape, place):
        return False
    *vectors, batches = parts
    return (batches is None or batches.device == place) and all(
        part is None or ((part.shape, part.device) == (shape[1:], place) and part.is_contiguous())
        for part in vectors
    )


def is_convolution(module: nn.Module) -> bool:
    return type(module).forward in _FORWARDS


@traceable
def run_fused(
    modules: list[Any],
    place: int,
    inputs: tuple[Any, ...],
    with_features: Callable[[Any, Tensor], Any],
    residual: Tensor | None = None,
    relu: bool = False,
) -> tuple[Any, int, bool] | None:
    """Run the convolution at `place` with what follows it, or return None.

    Gives the output, the place of the next module, and whether the output ends the list and
    includes the `residual` and `relu` that come after that.
    """
    conv = modules[place]
    if not is_unobserved(conv):
        return None
    rows = getattr(inputs[0], "features", None)
    if rows is None or rows.dtype == torch.float64:
        return None
    if not is_dynamo_compiling() and device.kernel_chip(rows.device) is None:
        return None
    if (nn.BatchNorm1d.forward, nn.ReLU.forward) != _TORCH_FORWARDS:
        return None
    norm = modules[place + 1] if _follows(modules, place + 1, NORMS) else None
    end = place + (1 if norm is None else 2)
    is_activated = _follows(modules, end, RELUS)
    # A residual in another dtype would change the result's.
    is_last = end == len(modules) and (
        residual is None or residual.dtype == device.product_dtype(rows)
    )
    if not is_last:
        residual, relu, end = None, is_activated, end + is_activated
    if norm is None:
        return conv.forward(*inputs, residual=residual, relu=relu), end, is_last

    parts = _norm_parts(norm)
    if parts is None:
        return None
    scale, shift, mean, variance, batches = parts
    if not norm.training:
        if mean is None or variance is None or torch.is_grad_enabled():
            return None
        statistics = {"mean": mean, "variance": variance, "eps": norm.eps}
        after = {"scale": scale, "shift": shift, "residual": residual, "relu": relu}
        return conv.forward(*inputs, **statistics, **after), end, is_last
    if norm.momentum is None or is_watched():
        return None
    out = conv.forward(*inputs)
    if not _suits_kernels(out.features, residual, parts):
        return with_features(out, nn.BatchNorm1d.forward(norm, out.features)), place + 2, False
    running = (mean, variance, batches) if norm.track_running_stats else (None,) * 3
    epilogue = Epilogue(None, scale, shift, residual, eps=norm.eps, relu=relu)
    rows = normalise(out.features, (*running, float(norm.momentum)), epilogue)
    return with_features(out, rows), end, is_last
