"""Operands that expose stray reads, and products in float64."""

import itertools

import torch

from voxtile.gemm import chain, chain_gradients, costs, ops, product, repeats
from voxtile.gemm.routes import Tiled, candidates

STORAGES = "rows", "columns", "offset", "pitched", "stepped"


def stored(values, storage):
    """`values` cut from a buffer full of NaN, or for integers of 100s."""
    if values.ndim < 2:
        return stored(values.reshape(1, -1), storage).reshape(values.shape)
    if storage == "columns":
        return stored(values.mT, "rows").mT
    *batch, rows, columns = values.shape
    step = 1 + (storage == "stepped")
    pitch = columns * step + (16 - columns % 8) * (storage == "pitched")
    first = 64 + (storage == "offset")
    count = torch.Size(batch).numel() * rows * pitch
    buffer = values.new_full((count + 256,), torch.nan if values.is_floating_point() else 100)
    view = buffer[first : first + count].view(*batch, rows, pitch)[..., : columns * step : step]
    return view.copy_(values)


def ternary(shape, dtype, device, storage="rows"):
    """Entries of -1, 0 and 1, whose sums are exact in float32."""
    return stored(torch.randint(-1, 2, shape, device=device).to(dtype), storage)


def exact_product(a, b, bias=None, relu=False):
    out = a.double() @ b.double() + (0 if bias is None else bias.double())
    return (out.relu() if relu else out).to(torch.int32 if a.dtype == torch.int8 else a.dtype)


def exact_chain(a, b0, b1, add0=(), relu=False, add1=None):
    bias = sum(addend.double() for addend in add0) if add0 else None
    return exact_product(exact_product(a, b0, bias, relu), b1, add1)


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm().clamp(min=1e-30))


def forget_plans():
    repeats._RUNS.clear()
    for cached in product.plan, product._gain, chain.plan, chain_gradients.plan:
        cached.cache_clear()


def every_route(monkeypatch, a, b, bias=None, relu=False, configs=slice(None)):
    """Yields each route that the product could take, having made it the only one."""
    monkeypatch.setattr(ops, "LEAST_WORK", 0)
    problem = product.call_of(a, b, bias, relu, False, a.dtype).problem()
    kinds = {}
    for route in candidates(problem):
        kinds.setdefault(route[1:] if isinstance(route, Tiled) else route, []).append(route)
    for route in itertools.chain(*(routes[configs] or routes for routes in kinds.values())):
        forget_plans()
        monkeypatch.setattr(costs, "choose", lambda _, route=route: route)
        yield route


def prefer_kernels(monkeypatch):
    """Small products then take the kernels that large ones would."""

    def choose(problem):
        routes = list(candidates(problem))
        tiled = [route for route in routes if isinstance(route, Tiled)]
        return min(tiled or routes, key=lambda route: costs.estimate(problem, route))

    monkeypatch.setattr(ops, "LEAST_WORK", 0)
    monkeypatch.setattr(costs, "choose", choose)
    monkeypatch.setattr(costs, "fusion_pays", lambda *_: True)
