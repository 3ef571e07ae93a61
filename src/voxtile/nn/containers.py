"""Mixing sparse modules with PyTorch's own."""

from typing import Any

from torch import Tensor, nn

from voxtile.epilogue import Epilogue
from voxtile.nn.fusion import is_convolution, is_unobserved, run_fused


class SparseModule(nn.Module):
    """Base of the modules that take a SparseTensor. `Sequential` gives others its features."""


class Sequential(SparseModule, nn.Sequential):
    """Runs modules in order. A plain one, such as BatchNorm1d or ReLU, acts on the features.

    A convolution runs fused with the BatchNorm1d and ReLU that follow it.
    """

    def forward(
        self, x: Any, *more: Any, residual: Tensor | None = None, relu: bool = False
    ) -> Any:
        """`more` goes to the first module. `residual` and then `relu` follow the last."""
        return run_in_order(list(self._modules.values()), x, more, residual, relu)


def run_in_order(
    modules: list[Any],
    x: Any,
    more: tuple[Any, ...] = (),
    residual: Tensor | None = None,
    relu: bool = False,
) -> Any:
    place = 0
    while place < len(modules):
        module = modules[place]
        if is_convolution(module) and (
            fused := run_fused(modules, place, (x, *more), residual, relu)
        ):
            x, place, is_finished = fused
            if is_finished:
                return x
        elif not more and is_unobserved(module, Sequential):  # its call would keep its input alive
            modules = [*modules[:place], *module._modules.values(), *modules[place + 1 :]]
        elif isinstance(module, SparseModule) or isinstance(x, Tensor):
            x, place = module(x, *more), place + 1
        else:
            x, place = x.with_features(module(x.features, *more)), place + 1
        more = ()
    if residual is None and not relu:
        return x
    ending = Epilogue(residual=residual, relu=relu)
    return ending.apply(x) if isinstance(x, Tensor) else x.with_features(ending.apply(x.features))
