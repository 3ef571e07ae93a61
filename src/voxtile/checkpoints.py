"""Weights that any version of spconv saved, brought to a voxtile model's layout."""

import copy
import math
from typing import Any, Literal

from torch import Tensor, nn

from voxtile.nn import SparseConv, SparseConvTranspose, SparseInverseConv, SubmanifoldConv
from voxtile.spconv.pytorch.conv import SparseConvolution

# K stands for the output channels, C for the input channels, and RS for all the kernel's axes.
Layout = Literal["RSCK", "RSKC", "KRSC"]
_CHANNEL_AXES = {"RSCK": (-1, -2), "RSKC": (-2, -1), "KRSC": (0, -1)}  # of K and C
_LAYERS = SparseConvolution, SubmanifoldConv, SparseConv, SparseConvTranspose, SparseInverseConv


def convert_spconv_weights[StateDict: dict[str, Any]](
    state_dict: StateDict, model: nn.Module, layout: Layout
) -> StateDict:
    """A copy of `state_dict` that `model` can load, whether it uses `vt.nn` or `voxtile.spconv`.

    `layout` is how the weights were saved, which their shapes cannot always tell: "RSCK" by spconv
    1.x and mmcv, "RSKC" by 2.0 and 2.1 with the Native algorithm, and "KRSC" by all others.
    """
    if layout not in _CHANNEL_AXES:
        raise ValueError(f"layout must be one of {', '.join(_CHANNEL_AXES)}, got {layout!r}")
    layers = {
        f"{name}.weight".removeprefix("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _LAYERS)
    }
    if not layers.keys() & state_dict.keys():
        raise ValueError(
            f"state_dict holds none of the model's sparse weights, such as {list(layers)[:2]}. "
            f"Its keys start with {list(state_dict)[:2]}"
        )
    converted = copy.copy(state_dict)  # with its `_metadata`
    for key in layers.keys() & state_dict.keys():
        converted[key] = _converted(key, state_dict[key], layers[key], layout)
    return converted


def _converted(key: str, saved: Tensor, layer: Any, layout: Layout) -> Tensor:
    shape = layer.weight.shape
    weight = saved.movedim(_CHANNEL_AXES[layout], (0, -1)) if saved.dim() > 2 else saved
    if weight.shape != shape:
        raise ValueError(
            f"{key} has shape {tuple(saved.shape)}, which is not the {layout} layout of "
            f"{shape[-1]} to {shape[0]} channels with kernel {tuple(shape[1:-1])}"
        )
    # In every layout, spconv reads the memory of an unstrided 1x1 weight as [Ci, Co].
    if isinstance(layer, SparseConvolution):
        return (saved if layer.conv1x1 else weight).reshape(shape).contiguous()
    if math.prod(layer.kernel_size) == math.prod(layer.stride) == layer.groups == 1:
        weight = saved.reshape(shape[-1], shape[0]).T
    return weight.reshape(shape).contiguous()
