"""What follows a product: relu((product + bias) * scale + shift + residual), each part optional."""

from typing import NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    relu: bool = False

    @property
    def only_biases(self) -> bool:
        """Whether it is no more than a bias and a ReLU."""
        return self.scale is None and self.shift is None and self.residual is None

    def contiguous(self) -> "Epilogue":
        """As kernels take it."""
        if self.only_biases and (self.bias is None or self.bias.is_contiguous()):
            return self
        bias, scale, shift, residual = (t if t is None else t.contiguous() for t in self[:4])
        return Epilogue(bias, scale, shift, residual, self.relu)

    def apply(self, values: Tensor) -> Tensor:
        """The epilogue in PyTorch. `tiles.store_with_epilogue` is its twin inside kernels."""
        if self.bias is not None:
            values = values + self.bias
        if self.scale is not None:
            values = values * self.scale
        if self.shift is not None:
            values = values + self.shift
        if self.residual is not None:
            values = values + self.residual
        return torch.relu(values) if self.relu else values
