"""Which of PyTorch's operators treat each row alone. Any that is not known to is refused."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

ELEMENTWISE = {
    *("_to_copy", "alias", "clone", "copy", "detach", "fill", "zero", "masked_fill", "where"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "_prelu_kernel", "threshold"),
    *("elu", "celu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish"),
    *("log_sigmoid_forward", "relu", "silu", "softplus", "floor_divide", "rsub"),
}
ALONG_AXES = {
    *("_softmax", "_log_softmax", "cumsum", "cumprod", "sort", "topk", "glu", "flip", "roll"),
    *("cat", "stack", "select", "slice", "split", "split_with_sizes", "unbind"),
    *("squeeze", "unsqueeze", "transpose", "index_select"),
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "std", "var_mean", "std_mean", "logsumexp", "linalg_vector_norm"),
}
# These take sizes, of which the first is then -1.
RESHAPES = {"view", "_unsafe_view", "expand"}
# The argument that may have rows, and those that may only beside it.
PRODUCTS = {
    "mm": ("self",),
    "addmm": ("mat1", "self"),
    "matmul": ("a", "bias"),
    "matmul_chain": ("a", "first", "second", "last"),
}


def name_of(operator: OpOverload) -> str:
    """An operator in place shares its name with the plain one."""
    name: str = operator.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def named(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = operator._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)}
    return {each.name: each.default_value for each in parameters} | given | kwargs


def _is_pointwise(operator: OpOverload) -> bool:
    name = name_of(operator)
    plain = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, operator)
    return name in ELEMENTWISE or torch.Tag.pointwise in (*operator.tags, *plain.tags)


def _broadcasts(tensors: list[Tensor], rank: int, has_rows: Callable[[Any], bool]) -> bool:
    """Whether rows meet rows, and other operands are the same for every row."""
    return all(
        each.dim() == rank if has_rows(each) else each.dim() < rank or each.shape[0] == 1
        for each in tensors
    )


def _spares_rows(name: str, arguments: dict[str, Any], rank: int) -> bool:
    axes = [arguments[key] for key in ("dim", "dims", "dim0", "dim1") if key in arguments]
    axes = [axis for each in axes for axis in (each if isinstance(each, list | tuple) else [each])]
    rank += name in ("stack", "unsqueeze")
    if axes and all(axis is not None and axis % rank for axis in axes):
        return True
    is_whole = name == "slice" and not arguments["start"] and arguments["step"] == 1
    return is_whole and (arguments["end"] is None or arguments["end"] >= 2**62)


def is_rowwise(
    operator: OpOverload,
    arguments: dict[str, Any],
    tensors: list[Tensor],
    out: Tensor,
    has_rows: Callable[[Any], bool],
) -> bool:
    """Whether row r of `out` depends only on row r of those among `tensors` that have rows."""
    name, first = name_of(operator), tensors[0]
    if operator.namespace not in ("aten", "voxtile") or out.dim() == 0:
        return False
    if name in PRODUCTS:
        rows, *addends = (arguments[key] for key in PRODUCTS[name])
        addends = [each for each in addends if each is not None]
        return (
            has_rows(rows)
            and rows.dim() == out.dim() == 2
            and sum(map(has_rows, tensors)) == 1 + sum(map(has_rows, addends))
            and _broadcasts(addends, 2, has_rows)
        )
    if _is_pointwise(operator):
        return _broadcasts(tensors, out.dim(), has_rows)
    if name in ALONG_AXES:
        has_right_rows = [has_rows(each) for each in tensors] == (
            [True, False] if name == "index_select" else [True] * len(tensors)
        )
        return has_right_rows and _spares_rows(name, arguments, first.dim())
    if any(map(has_rows, tensors[1:])):
        return False
    if name in RESHAPES and "size" in arguments:
        is_same = math.prod(first.shape[1:]) == math.prod(out.shape[1:])
        is_told_apart = arguments["size"][0] == -1 or len(first) > 1
        return is_told_apart and (first.dim() == out.dim() if name == "expand" else is_same)
    if name == "native_batch_norm":
        return not arguments["training"]
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return len(arguments["normalized_shape"]) < first.dim()
    if name == "constant_pad_nd":
        return len(arguments["pad"]) < 2 * first.dim()
    if name == "index":
        return len(tensors) == 2 and arguments["indices"][0] is None
    return False


def looked_up(operator: OpOverload, arguments: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The table and the indices, if the operator only picks entries along a table's first axis."""
    name = name_of(operator)
    if name == "embedding":
        return arguments["weight"], arguments["indices"]
    if name == "index_select" and arguments["dim"] == 0:
        return arguments["self"], arguments["index"]
    if name == "index" and len(arguments["indices"]) == 1:
        return arguments["self"], arguments["indices"][0]
    return None
