"""Time every route of one product beside its estimate, to inform voxtile/gemm/costs.py.

python benchmarks/routes.py 500000 131 259 --transposed b
"""

import argparse
from functools import partial

import torch
from matmul_cases import Product
from report import row
from timing import device_times

from voxtile.epilogue import Epilogue
from voxtile.gemm import costs, product
from voxtile.gemm.routes import Tiled, candidates


def describe(route):
    if not isinstance(route, Tiled):
        return "PyTorch on aligned copies" if route.on_copies else "PyTorch"
    return f"{route.config[:5]}, A {route.a.name}, B {route.b.name}, skew {route.skew.name}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs=3, help="M, N and K")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--transposed", default="", choices=["", "a", "b", "ab"])
    parser.add_argument(
        "--dtype", default="float16", choices=["float16", "bfloat16", "float32", "int8"]
    )
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    a, b = Product(*options.sizes, options.batch, options.transposed).operands(dtype)
    call = product.call_of(a, b, None, False, False, dtype)
    problem = call.problem()
    routes, chosen = list(candidates(problem)), costs.choose(problem)
    steps = [
        partial(product.plan_route(call, problem, route), a, b, Epilogue()) for route in routes
    ]
    row("route", "microseconds", "estimate", "")
    for time, route in sorted(
        zip(device_times(steps), routes, strict=True), key=lambda pair: pair[0]
    ):
        row(
            describe(route),
            f"{time:.1f}",
            f"{costs.estimate(problem, route):.1f}",
            "chosen" * (route == chosen),
        )
