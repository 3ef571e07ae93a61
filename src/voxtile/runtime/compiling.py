"""How operators meet `torch.compile`."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `function` as it is, between the graphs of a compiled model."""
    hidden: Callable[Parameters, Result] = _disable_dynamo(function)

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Hiding costs microseconds, and its first use imports the compiler.
        is_watched = is_dynamo_compiling() or get_eval_frame_callback() is not None
        return (hidden if is_watched else function)(*args, **kwargs)

    return call
