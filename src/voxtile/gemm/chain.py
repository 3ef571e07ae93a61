"""Run a chain of two products: in one kernel where that pays, and else one after the other."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtile.epilogue import Epilogue
from voxtile.gemm import costs, portable
from voxtile.gemm.configs import ChainConfig, chain_config, chain_widths, kernel_precision
from voxtile.gemm.copies import Operand, widened
from voxtile.gemm.matrices import (
    Facts,
    Layout,
    Matrix,
    addressing,
    batch_of,
    facts,
    matrix,
    with_typical_rows,
)
from voxtile.gemm.product import product
from voxtile.gemm.tile_padding import TilePadding
from voxtile.runtime import device
from voxtile.runtime.indexing import VECTOR_BYTES, ceil_div


class Chain(NamedTuple):
    """All that a plan depends on."""

    chip: device.Chip
    dtype: torch.dtype
    precision: str
    operands: tuple[Facts, ...]  # a, b0, b1, and the first, second and last addend
    relu: bool

    def matrices(self) -> list[Matrix]:
        return list(map(matrix, self.operands))

    def typical(self) -> "Chain":
        a, *rest = self.operands
        return self._replace(operands=(with_typical_rows(a, rest[:2], rest[2:]), *rest))

    def sizes(self) -> tuple[int, int, int, int]:
        a, _, b1 = self.matrices()[:3]
        return a.shape[-2], b1.shape[-2], a.shape[-1], b1.shape[-1]

    def widths(self) -> tuple[int, int]:
        return chain_widths(self.precision, *self.sizes()[2:])

    def fusion(self) -> tuple[ChainConfig, TilePadding] | None:
        setting, widths = (self.chip, self.dtype.itemsize, self.precision), self.widths()
        config = chain_config(*setting, *widths, self.operands[3] is not None)
        if config is None:
            return None
        padding = TilePadding(self.sizes(), (config.rows, config.middle, *widths))
        samples = math.prod(batch_of(*self.matrices()[:3]))
        return (config, padding) if costs.fusion_pays(*setting, samples, padding, config) else None

    def streamed(self, source: Matrix) -> Operand:
        """An operand of the kernel's loop. It must be wide, however small the chain.

        Tiles that load element by element share an address, which ptxas 12.8 can get wrong.
        """
        return widened(
            source, self.dtype, Layout.wide_columns if self.precision == "tf32" else None
        )

    def constants(self, config: ChainConfig) -> dict[str, object]:
        return {
            "RELU": self.relu,
            "PRECISION": kernel_precision(self.precision),
            "num_warps": config.warps,
            "num_stages": config.stages,
        }


def chain_of(
    a: Tensor, b0: Tensor, b1: Tensor, *addends: Tensor | None, relu: bool, any_rows: bool
) -> Chain | None:
    """None where no kernel can serve."""
    chip, dtype = device.kernel_chip(a.device), a.dtype
    if chip is None or dtype == torch.float64 or not (a.numel() and b0.numel() and b1.numel()):
        return None
    operands = facts(a, any_rows), facts(b0), facts(b1), *map(facts, addends)
    return Chain(chip, dtype, device.precision(chip, dtype), operands, relu)


@lru_cache(maxsize=1024)
def plan(chain: Chain) -> Callable[..., Tensor] | None:
    from voxtile.gemm.chain_kernel import chain_tiles  # imports Triton

    if (fusion := chain.fusion()) is None:
        return None
    (config, padding), (a, b0, b1, *addends) = fusion, chain.matrices()
    (m, n, k, o), batch = padding.sizes, batch_of(a, b0, b1)
    samples, vector = math.prod(batch), VECTOR_BYTES // chain.dtype.itemsize
    of_b0, of_b1 = chain.streamed(b0), chain.streamed(b1)
    whole = Matrix.dense(*batch, m, o), a, of_b0.matrix, of_b1.matrix, None, None, None
    places = addressing(batch, vector, whole, addends)
    variant = chain_tiles.bind(
        (n, k, o),
        places.batch,
        places.steps,
        **places.constants(padding),
        **chain.constants(config),
    )

    def run(a: Tensor, b0: Tensor, b1: Tensor, *addends: Tensor | None) -> Tensor:
        rows = a.shape[-2]
        out = a.new_empty((*batch, rows, o))
        arguments = out, a, of_b0.of(b0), of_b1.of(b1), *addends, rows
        variant.launch(samples * ceil_div(rows, config.rows), arguments)
        return out

    return run


def fused_plan(*arguments: Any) -> Callable[..., Tensor] | None:
    """For the arguments of `chained_product`: a function of its tensors, if one kernel pays."""
    *tensors, relu, sparse = arguments
    chain = chain_of(*tensors, relu=relu, any_rows=sparse)
    return None if chain is None else plan(chain.typical())


def chained_product(
    a: Tensor,
    b0: Tensor,
    b1: Tensor,
    first: Tensor | None,
    second: Tensor | None,
    last: Tensor | None,
    relu: bool,
    sparse: bool,
) -> Tensor:
    """relu(a @ b0 + first + second) @ b1 + last, without gradients."""
    if a.is_cpu and device.kernel_chip(a.device) is None:
        return portable.chain_in_chunks(a, b0, b1, first, second, last, relu)
    if (fused := fused_plan(a, b0, b1, first, second, last, relu, sparse)) is not None:
        return fused(a, b0, b1, first, second, last)
    hidden = product(a, b0, Epilogue(portable.added(first, second), relu=relu), sparse)
    return product(hidden, b1, Epilogue(last), sparse)
