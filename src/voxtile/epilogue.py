"""What follows a product. Each part is optional.

relu(((product + bias) - mean) / sqrt(variance + eps) * scale + shift + residual)
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtile.dtypes import widened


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

    def fill(self, out: Tensor, bands: Iterable[Tensor]) -> Tensor:
        """`apply` into `out`, for bands of sums that nothing else needs, autograd included.

        It works in place. On a CPU, fresh memory costs more in page faults than the arithmetic.
        """
        top, (gain, offset) = 0, self.folded(out)
        for sums in bands:
            band = slice(top, top := top + len(sums))
            if gain is not None and offset is not None:
                torch.addcmul(offset, sums, gain, out=sums)
            elif offset is not None:
                sums += offset
            if self.residual is not None:
                sums += self.residual[band]
            out[band] = sums.relu_() if self.relu else sums
        return out

    def overwrite(self, sums: Tensor) -> Tensor:
        return self.fill(sums, [sums])

    def folded(self, out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """What comes before the residual, as one factor and one term for each column."""
        if self.only_biases:
            return None, self.bias
        zeros = out.new_zeros(out.shape[1], dtype=widened(out.dtype))
        gain = Epilogue(scale=self.scale, variance=self.variance, eps=self.eps).apply(zeros + 1)
        return gain, self._replace(residual=None, relu=False).apply(zeros)


NO_EPILOGUE = Epilogue()
