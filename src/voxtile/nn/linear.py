"""Linear layers for dense and sparse tensors. Their weights are `torch.nn.Linear`'s."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from voxtile.gemm.checks import is_relu
from voxtile.gemm.ops import Activation, multiply, multiply_twice
from voxtile.nn.containers import SparseModule
from voxtile.nn.fusion import parameter
from voxtile.sparse.tensor import SparseTensor


def _on_rows[Rows: (Tensor, SparseTensor)](
    x: Rows, layer: Callable[[Tensor, bool], Tensor]
) -> Rows:
    if isinstance(x, SparseTensor):
        return SparseTensor.on(x.domain, layer(x.features, True))
    return layer(x, False)


class Linear(SparseModule, nn.Linear):
    """`torch.nn.Linear` on `vt.matmul`, with an optional ReLU in the same kernel."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
    ) -> None:
        is_relu(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward[Rows: (Tensor, SparseTensor)](self, input: Rows) -> Rows:
        weight, bias = parameter(self, "weight"), parameter(self, "bias")
        rest, names = (weight.mT, bias, self.activation), ("input", "weight.mT")
        return _on_rows(input, lambda x, sparse: multiply(x, *rest, sparse, names))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class MLP(SparseModule):
    """Two linear layers on `vt.matmul_chain`.

    Its state dict is that of `Sequential(Linear, ReLU, Linear)`, or with no activation that of
    `Sequential(Linear, Linear)`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.activation = activation
        self.add_module("0", nn.Linear(in_features, hidden_features, bias, device, dtype))
        last = nn.Linear(hidden_features, out_features, bias, device, dtype)
        self.add_module("2" if is_relu(activation) else "1", last)

    def forward[Rows: (Tensor, SparseTensor)](self, input: Rows) -> Rows:
        first: nn.Linear
        last: nn.Linear
        first, last = self._modules.values()  # type: ignore[assignment]
        b0, b1 = parameter(first, "weight").mT, parameter(last, "weight").mT
        rest = b0, b1, parameter(first, "bias"), self.activation, parameter(last, "bias")
        names = "input", "the first weight.mT", "the last weight.mT"
        return _on_rows(input, lambda x, sparse: multiply_twice(x, *rest, sparse, names))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
