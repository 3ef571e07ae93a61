"""What follows a product. Each part is optional.

relu(((product + bias) - mean) / sqrt(variance + eps) * scale + shift + residual)
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU_CHUNK = 2**17  # elements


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

    def arguments(self) -> tuple[Any, ...]:
        """As kernels take it. ReLU is one of their constants."""
        bias, scale, shift, residual, mean, variance, eps, _ = self
        return (
            bias if bias is None else bias.contiguous(),
            scale if scale is None else scale.contiguous(),
            shift if shift is None else shift.contiguous(),
            residual if residual is None else residual.contiguous(),
            mean if mean is None else mean.contiguous(),
            variance if variance is None else variance.contiguous(),
            float(eps),
        )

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

    def overwrite(self, values: Tensor) -> Tensor:
        """`apply`, for a matrix of sums that nothing else needs, autograd included.

        On a CPU, fresh memory for each step would cost more in page faults than the step does.
        """
        if not values.is_cpu or (self.only_biases and self.bias is None and not self.relu):
            return self.apply(values)
        size, residual = max(CPU_CHUNK // max(values.shape[1], 1), 1), self.residual
        for top in range(0, len(values), size):
            band = slice(top, top + size)
            own = self if residual is None else self._replace(residual=residual[band])
            values[band] = own.apply(values[band])
        return values


NO_EPILOGUE = Epilogue()
