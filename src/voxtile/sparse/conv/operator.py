"""Convolution as a registered operator, for `torch.compile` and `capture`."""

from typing import Any

import torch
from torch import Tensor

from voxtile.dtypes import widened
from voxtile.epilogue import Epilogue
from voxtile.sparse.conv.autograd import gradients, product_along
from voxtile.sparse.rulebook.traced import ROUTE, Route, bare_operator, operator

ROUTED = len(Route._fields)


def run(rows: Tensor, weight: Tensor, route: Route, epilogue: Epilogue) -> Tensor:
    step = route.step()
    return product_along(rows, weight, step.book, step.to_fine, epilogue)


def grouped(rows: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Route, Epilogue]:
    """The operator's arguments as `run` takes them."""
    return rows, weight, Route(*rest[:ROUTED]), Epilogue(*rest[ROUTED:])


def _convolve(*arguments: Any) -> Tensor:
    return run(*grouped(*arguments))


def _fake(rows: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return rows.new_empty(Route(*rest[:ROUTED]).rows, weight.shape[0])


def _gradients(grad: Tensor, rows: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    step, (for_rows, for_weight) = Route(*rest[:ROUTED]).step(), rest[ROUTED:]
    paired, way = rows if for_weight else None, (rows.shape[1], step.book, step.to_fine)
    found = gradients(grad, paired, weight, *way, for_rows, weight.dtype)
    return [each for each in found if each is not None]


def _fake_gradients(grad: Tensor, rows: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    pairs = zip((rows, weight), rest[ROUTED:], strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in pairs if is_wanted]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, route, _ = grouped(*inputs)
    ctx.save_for_backward(rows, weight, route.near, route.far)
    ctx.way = route.geometry, route.to_fine


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    found = iter(_GRADIENTS(grad, *ctx.saved_tensors, *ctx.way, *needed[:2]))
    grads: list[Tensor | None] = [None] * len(needed)
    grads[:2] = [next(found) if is_needed else None for is_needed in needed[:2]]
    grads[2 + ROUTED] = grad.sum(0, dtype=widened(grad.dtype)) if needed[2 + ROUTED] else None
    return tuple(grads)


_GRADIENTS = operator(
    "convolve_backward",
    f"(Tensor grad, Tensor rows, Tensor weight, {ROUTE}, bool for_rows, bool for_weight)"
    " -> Tensor[]",
    _gradients,
    _fake_gradients,
)
operator(
    "convolve_tracked",
    f"(Tensor rows, Tensor weight, {ROUTE}, Tensor? bias) -> Tensor",
    _convolve,
    _fake,
).register_autograd(_backward, setup_context=_keep)
bare_operator(
    "convolve",
    f"(Tensor rows, Tensor weight, {ROUTE}, Tensor? bias, Tensor? scale, Tensor? shift,"
    " Tensor? residual, Tensor? mean, Tensor? variance, float eps, bool relu) -> Tensor",
    _convolve,
    _fake,
)


def convolve_traced(rows: Tensor, weight: Tensor, route: Route, epilogue: Epilogue) -> Tensor:
    """With gradients, only the bias is ours. The compiler fuses the rest."""
    if not torch.is_grad_enabled():
        out: Tensor = torch.ops.voxtile.convolve(rows, weight, *route, *epilogue)
        return out
    out = torch.ops.voxtile.convolve_tracked(rows, weight, *route, epilogue.bias)
    return Epilogue(None, *epilogue[1:]).apply(out).to(out.dtype)
