"""`voxtile::matmul` and its gradients, which are products too."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxtile.activation.ops import GRADIENT as RELU_GRADIENT
from voxtile.epilogue import Epilogue
from voxtile.gemm import portable
from voxtile.gemm.layer_gradients import layer_gradients
from voxtile.gemm.matrices import lies_by_columns
from voxtile.gemm.product import product
from voxtile.runtime.operator import Operator


class Form(NamedTuple):
    """An input's shape and order. A gradient that shares them saves autograd a copy."""

    shape: torch.Size
    transposed: bool

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        return Form(tensor.shape, lies_by_columns(tensor.stride()))


def allocate_product(a: Tensor, *rest: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], *(t.shape[:-2] for t in rest))
    shape = *batch, a.shape[-2], rest[-1].shape[-1]
    return a.new_empty(shape, dtype=portable.result_dtype(a.dtype))


def _in_form(left: Tensor, right: Tensor, form: Form) -> Tensor:
    if form.transposed:
        return MATMUL(right.mT, left.mT, None, False, False).mT.sum_to_size(form.shape)
    return MATMUL(left, right, None, False, False).sum_to_size(form.shape)


def left_gradient(grad: Tensor, a: Form, b: Tensor, sparse: bool) -> Tensor:
    return MATMUL(grad, b.mT, None, False, True) if sparse else _in_form(grad, b.mT, a)


def right_gradient(grad: Tensor, a: Tensor, b: Form, sparse: bool) -> Tensor:
    if sparse:  # here the row count is K, on which our routes and masks would depend
        return portable.product(grad.mT, a, None, False).mT
    if len(b.shape) == 2 and a.ndim > 2:  # one long sum, in place of a matrix for each sample
        rows = math.prod(a.shape[:-1])
        a, grad = a.reshape(rows, b.shape[0]), grad.reshape(rows, b.shape[1])
    return _in_form(a.mT, grad, b)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, relu, ctx.sparse = inputs
    for_a, for_b = ctx.needs_input_grad[:2]
    ctx.forms = Form.of(a), Form.of(b), None if bias is None else bias.shape
    ctx.save_for_backward(a if for_b else None, b if for_a else None, output if relu else None)


def _in_one_pass(grad: Tensor, a: Tensor, b: Form, for_bias: bool) -> tuple[Tensor, Any] | None:
    if torch.is_grad_enabled() or len(b.shape) != 2 or not MATMUL.runs_directly(grad, a):
        return None
    shape, bias_dtype = b.shape[::-1] if b.transposed else b.shape, a.dtype if for_bias else None
    found = layer_gradients(grad, a, shape, a.dtype, bias_dtype, turned=not b.transposed)
    return (found[0].mT, found[1]) if found and b.transposed else found


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, activated), (a_form, b_form, bias_shape) = ctx.saved_tensors, ctx.forms
    for_a, for_b, for_bias = ctx.needs_input_grad[:3]
    if activated is not None:
        grad = RELU_GRADIENT(grad, activated.detach())
    grad_a = left_gradient(grad, a_form, b, ctx.sparse) if for_a else None
    found = _in_one_pass(grad, a, b_form, for_bias) if for_b and ctx.sparse else None
    grad_b, sums = found or (right_gradient(grad, a, b_form, ctx.sparse) if for_b else None, grad)
    return grad_a, grad_b, sums.sum_to_size(bias_shape) if for_bias else None, None, None


MATMUL = Operator(
    "matmul",
    "(Tensor a, Tensor b, Tensor? bias, bool relu, bool sparse) -> Tensor",
    run=lambda a, b, bias, relu, sparse: product(a, b, Epilogue(bias, relu=relu), sparse),
    portable=lambda a, b, bias, relu, sparse: portable.product(a, b, bias, relu),
    fake=lambda a, b, *_: allocate_product(a, b),
    keep=_keep,
    backward=_backward,
)
