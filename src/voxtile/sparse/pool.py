"""Pooling over windows and over whole samples, and unpooling."""

from typing import Any

import torch
from torch import Tensor

from voxtile.arguments import PerAxis
from voxtile.epilogue import Epilogue
from voxtile.runtime.compiling import traceable
from voxtile.runtime.operator import quick_apply
from voxtile.sparse.channelwise.reduction import PLAIN, Terms, reduce_taps
from voxtile.sparse.checks import float_features, refuse_second_derivative, step_up
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.rulebook.domain import Domain, Step
from voxtile.sparse.rulebook.traced import ROUTE, Route, TracedDomain, domain_of, rows_operator
from voxtile.sparse.segments import Reduction
from voxtile.sparse.tensor import SparseTensor

PART_ROWS, MOST_PARTS = 16, 2048  # into which a sample is cut, so that it fills a GPU


@traceable
def sparse_max_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> SparseTensor:
    """The maximum of the sites in each window, at the sites that `sparse_conv` would give.

    `stride` is by default the kernel size. Sites that tie share the gradient evenly.
    """
    geometry = _windows(x, kernel_size, stride, padding, dilation)
    step = x.domain.coarser(geometry)
    return SparseTensor.on(step.domain, pool_along(step, x.domain, x.features, "max"))


@traceable
def sparse_avg_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> SparseTensor:
    """As `sparse_max_pool`, with the mean. Empty cells do not count."""
    geometry = _windows(x, kernel_size, stride, padding, dilation)
    step = x.domain.coarser(geometry)
    return SparseTensor.on(step.domain, pool_along(step, x.domain, x.features, "mean"))


@traceable
def sparse_unpool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    onto: SparseTensor | None = None,
    output_padding: PerAxis = 0,
) -> SparseTensor:
    """Give each finer site the mean of the sites of `x` whose windows hold it.

    The output has the sites that `sparse_conv_transpose` would give. A site of `onto` in no such
    window gets zeros.
    """
    step = step_up(x, _windows(x, kernel_size, stride, padding, dilation), onto, output_padding)
    return SparseTensor.on(step.domain, pool_along(step, x.domain, x.features, "mean"))


@traceable
def global_pool(x: SparseTensor, reduce: Reduction = "mean") -> Tensor:
    """The "mean", "sum" or "max" of each sample's rows: [B, C]. An empty sample gives zeros."""
    rows = float_features("x", x)
    if reduce not in ("mean", "sum", "max"):
        raise ValueError(f'reduce must be "mean", "sum" or "max", got {reduce!r}')
    domain: Any = x.domain
    if isinstance(domain, TracedDomain):
        pooled: Tensor = torch.ops.voxtile.pool_samples(rows, domain.handle, reduce)
        return pooled
    return _pool_samples(rows, domain, reduce)


def _pool_samples(rows: Tensor, domain: Domain, reduction: Reduction) -> Tensor:
    sites = domain.on_stream()
    parts = min(rows.shape[0] // (PART_ROWS * max(sites.grid[0], 1)) + 1, MOST_PARTS)
    return sites.samples.reduce(rows, reduction, parts=parts)


def _windows(
    x: SparseTensor, kernel: PerAxis, stride: PerAxis | None, padding: PerAxis, dilation: PerAxis
) -> Geometry:
    float_features("x", x)
    return Geometry.of(
        len(x.shape), kernel, kernel if stride is None else stride, padding, dilation
    )


def pool_along(
    step: Step,
    start: Domain,
    rows: Tensor,
    reduction: Reduction,
    relu: bool = False,
    share: bool = True,
) -> Tensor:
    """The output's features. A site's rows are first reduced in the same way.

    With `relu`, a maximum starts from zero. Unless they `share` it, each site that ties for a
    maximum gets the whole gradient.
    """
    if isinstance(step.book, Route):
        out: Tensor = torch.ops.voxtile.pool(rows, *step.book, reduction, relu, share)
        return out
    rows = start.on_stream().merge(rows, reduction)
    arguments = step.book, step.to_fine, reduction, relu
    if rows.requires_grad and torch.is_grad_enabled():
        pooled: Tensor = _pool_tracked(rows, share, *arguments)
        return pooled
    return _pool(rows, *arguments)


def _pool(rows: Tensor, book: Rulebook, to_fine: bool, reduction: Reduction, relu: bool) -> Tensor:
    return reduce_taps(rows, book.table(to_fine), reduction, PLAIN, Epilogue(relu=relu))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, share: bool, *arguments: Any) -> Tensor:
        out = _pool(rows, *arguments)
        ctx.share, (ctx.book, ctx.to_fine, ctx.reduction, _) = share, arguments
        if ctx.reduction == "max":
            ctx.save_for_backward(rows, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("sparse pooling")
        table, terms = ctx.book.table(ctx.to_fine), PLAIN
        if ctx.reduction == "mean":
            grad = grad / table.counts.clamp(min=1)
        elif ctx.reduction == "max":
            rows, out = (saved.contiguous() for saved in ctx.saved_tensors)
            terms = Terms(of_targets=rows, of_sources=out)
            if ctx.share:
                tied = Terms(of_targets=out, of_sources=rows)
                grad = grad / reduce_taps(torch.ones_like(rows), table, "sum", tied)
        grad, back, _ = ctx.book.gather(grad, not ctx.to_fine)
        return reduce_taps(grad, back, "sum", terms), *[None] * 5


_pool_tracked = quick_apply(_Pool)


def _pool_routed(rows: Tensor, *arguments: Any) -> Tensor:
    route = Route(*arguments[:4])
    return pool_along(route.step(), domain_of(route.near), rows, *arguments[4:])


rows_operator(
    "pool",
    f"{ROUTE}, str reduction, bool relu, bool share",
    _pool_routed,
    lambda rows, *arguments: rows.new_empty(Route(*arguments[:4]).rows, rows.shape[1]),
)
rows_operator(
    "pool_samples",
    "Tensor handle, str reduction",
    lambda rows, handle, reduction: _pool_samples(rows, domain_of(handle), reduction),
    lambda rows, handle, _: rows.new_empty(handle.shape[2], rows.shape[1]),
)
