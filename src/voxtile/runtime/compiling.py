"""How operators meet `torch.compile`."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run `function` as it is, between the graphs of a compiled model."""
    hidden: Callable[Parameters, Result] = _disable_dynamo(function)

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Hiding imports the compiler, which takes a second, so it waits until someone else has.
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call
