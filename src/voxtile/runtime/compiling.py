"""How operators meet `torch.compile`."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling


def _follows_dynamic_shapes() -> bool:
    from torch._guards import TracingContext

    mode: Any = TracingContext.get().fake_mode
    return bool(mode.shape_env.allow_dynamic_output_shape_ops)


# As `torch.compiler.assume_constant_result`, which would import the compiler.
_follows_dynamic_shapes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_tracing_sites() -> bool:
    """Whether the compiler can follow row counts that depend on data, as with `fullgraph=True`."""
    return is_dynamo_compiling() and _follows_dynamic_shapes()


def untraced[**Parameters, Result](
    function: Callable[Parameters, Result], *, unless_whole: bool = False
) -> Callable[Parameters, Result]:
    """Run `function` as it is, between the graphs of a compiled model."""
    hidden: Callable[Parameters, Result] = _disable_dynamo(function)

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        # Hiding costs microseconds, and its first use imports the compiler.
        if is_dynamo_compiling():
            return (function if unless_whole and is_tracing_sites() else hidden)(*args, **kwargs)
        return (function if get_eval_frame_callback() is None else hidden)(*args, **kwargs)

    return call


def traceable[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Part of the graph where the compiler can follow sites, and otherwise `untraced`."""
    return untraced(function, unless_whole=True)


def remembered[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a pure function of sizes. The compiler sees the function itself, as sizes may vary."""
    cached: Callable[..., Result] = lru_cache(maxsize=1024, typed=True)(function)

    @wraps(function)
    def call(*args: Any) -> Result:
        return function(*args) if is_dynamo_compiling() else cached(*args)

    return call
