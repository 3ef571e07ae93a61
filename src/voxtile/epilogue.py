"""What follows a product. Each part is optional.

relu(((product + bias) - mean) / sqrt(variance + eps) * scale + shift + residual)
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 1e-5
    relu: bool = False

    @property
    def only_biases(self) -> bool:
        """Whether it is no more than a bias and a ReLU."""
        return self.scale is self.shift is self.residual is self.mean is self.variance is None

    def arguments(self) -> list[Any]:
        """As kernels take it. ReLU is one of their constants."""
        tensors = [part if part is None else part.contiguous() for part in self[:6]]
        return [*tensors, float(self.eps)]

    def contiguous(self) -> "Epilogue":
        fields: list[Any] = [*self.arguments(), self.relu]
        return Epilogue(*fields)

    def apply(self, values: Tensor) -> Tensor:
        """The epilogue in PyTorch. In kernels it is `tiles.finish` and `tiles.store_finished`."""
        if self.bias is not None:
            values = values + self.bias
        if self.mean is not None:
            values = values - self.mean
        if self.variance is not None:
            wide = torch.promote_types(self.variance.dtype, torch.float32)
            values = values * torch.rsqrt(self.variance.to(wide) + self.eps)
        if self.scale is not None:
            values = values * self.scale
        if self.shift is not None:
            values = values + self.shift
        if self.residual is not None:
            values = values + self.residual
        return torch.relu(values) if self.relu else values


NO_EPILOGUE = Epilogue()
