"""Register an operator with PyTorch, and call it at the least host cost that is still right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = Tensor, torch.nn.Parameter


def is_transformed() -> bool:
    """Whether torch.func or forward-mode autograd is at work. They need PyTorch's own operators."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a compiler, tracer or dispatch mode has to see each operator."""
    return bool(
        is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory holds its values as they are."""
    return (
        type(tensor) in _PLAIN_TYPES
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())
    )


def quick_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply` that skips its Python layer unless torch.func needs it."""
    bare = super(torch.autograd.Function, function).apply

    def apply(*arguments: Any) -> Any:
        return (function.apply if torch._C._are_functorch_transforms_active() else bare)(*arguments)

    return apply


class Operator:
    """`torch.ops.voxtile.<name>`. Its first `tensors` arguments are tensors or None.

    `run` computes the result, `portable` does so with PyTorch's operators alone, and `fake` only
    allocates it. `keep` and `backward` are as `torch.library.register_autograd` takes them.
    Plain eager calls skip the dispatcher, which would double their host time.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        run: Callable[..., Tensor],
        portable: Callable[..., Tensor],
        fake: Callable[..., Tensor],
        keep: Callable[..., None],
        backward: Callable[..., Any],
    ) -> None:
        self.definition = torch.library.custom_op(
            f"voxtile::{name}", run, mutates_args=(), schema=schema
        )
        self.definition.register_fake(fake)
        self.definition.register_autograd(backward, setup_context=keep)
        self.registered: Callable[..., Tensor] = getattr(torch.ops.voxtile, name).default
        self._tensors = schema.partition("->")[0].count("Tensor")
        self._run, self._portable = run, portable

        def forward(ctx: Any, *arguments: Any) -> Tensor:
            out = run(*arguments)
            keep(ctx, arguments, out)
            return out

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._run_tracked = quick_apply(function)

    def _way(self, tensors: tuple[Any, ...]) -> Callable[..., Tensor]:
        if is_transformed():
            return self._portable
        if is_watched():
            return self.registered
        way = self._run
        for tensor in tensors:
            if tensor is None:
                continue
            if not is_plain(tensor):
                return self.registered
            if tensor.requires_grad and torch.is_grad_enabled():
                way = self._run_tracked
        return way

    def runs_directly(self, *tensors: Tensor | None) -> bool:
        """Whether a call on these would do nothing but `run`."""
        return self._way(tensors) is self._run

    def __call__(self, *arguments: Any) -> Tensor:
        return self._way(arguments[: self._tensors])(*arguments)
