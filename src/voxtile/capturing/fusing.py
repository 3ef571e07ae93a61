"""Fold the batch norm, residual and ReLU after a recorded product into its epilogue."""

from collections import Counter
from collections.abc import Sequence

import torch

from voxtile.capturing.tape import Call, Value
from voxtile.epilogue import Epilogue

aten = torch.ops.aten
_RELUS = aten.relu.default, aten.relu_.default


def _absorbed(
    epilogue: Epilogue, product: Value, call: Call, uses: Counter[Value]
) -> Epilogue | None:
    """The epilogue that also does `call` to the product, if there is one."""
    if epilogue.relu or call.kwargs or any(uses[each] for each in call.outputs[1:] if each):
        return None
    is_first = call.args[0] is product
    if call.function in _RELUS:
        return epilogue._replace(relu=True)
    if call.function is aten.native_batch_norm.default and is_first and epilogue.only_biases:
        _, scale, shift, mean, variance, _, _, eps = call.args
        if len(product.form) == 2:
            return Epilogue(epilogue.bias, scale, shift, None, mean, variance, eps)
    if call.function is aten.add.Tensor or (call.function is aten.add_.Tensor and is_first):
        other = call.args[1 if is_first else 0]
        is_alike = isinstance(other, Value) and (other.level, other.form) == (
            product.level,
            product.form,
        )
        if is_alike and epilogue.residual is None:
            return epilogue._replace(residual=other)
    return None


def fused(calls: Sequence[Call], wanted: Sequence[Value]) -> list[Call]:
    """A product moves to the place of the last call that it absorbs."""
    uses = Counter([*wanted, *(value for call in calls for value in call.inputs())])
    done: list[Call] = []
    products: dict[Value | None, Call] = {}
    for call in calls:
        for value in call.inputs():
            product = products.get(value)
            if product is None or uses[value] > 1:
                continue
            if epilogue := _absorbed(product.args[-1], value, call, uses):
                done.remove(product)
                call = Call(product.function, (*product.args[:-1], epilogue), {}, call.outputs[:1])
                break
        if call.mutates:  # it may edit what an earlier product reads
            products.clear()
        if call.args and isinstance(call.args[-1], Epilogue):
            products[call.outputs[0]] = call
        done.append(call)
    return done
