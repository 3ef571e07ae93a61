"""Notice when a model's Python code uses a size that differs from scan to scan."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

COUNTS_ROWS = "uses the number of rows in Python. Only view and reshape may take it, as -1 would do"
# These show a tensor's values or memory to code that no mode can watch.
ESCAPES = {"tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data"}
ESCAPES |= {"data_ptr", "untyped_storage", "storage"}


class WatchedSize(torch.SymInt):
    """Calls `on_use` whenever its value matters. PyTorch passes a SymInt on without reading it."""

    def __init__(self, value: int, on_use: Callable[[], None]) -> None:
        self.value, self.on_use = value, on_use

    def __index__(self) -> int:
        self.on_use()
        return self.value

    def __repr__(self) -> str:
        return repr(self.__index__())


def _delegate(name: str, function: Callable[..., Any], is_reflected: bool = False) -> None:
    def method(*operands: Any) -> Any:
        if name in ("eq", "ne") and operands[0] is operands[1]:
            return name == "eq"
        plain = [each.__index__() if isinstance(each, WatchedSize) else each for each in operands]
        return function(*(plain[::-1] if is_reflected else plain))

    setattr(WatchedSize, f"__{'r' * is_reflected}{name}__", method)


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift":
    _delegate(_name, getattr(operator, _name))
    _delegate(_name, getattr(operator, _name), is_reflected=True)
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs":
    _delegate(_name, getattr(operator, _name))
for _function in int, float, bool, hash, format, round, math.ceil, math.floor:
    _delegate(_function.__name__, _function)


class SizeWatcher(TorchFunctionMode):
    """Hides the row count of tensors from the model, and their memory."""

    def __init__(
        self,
        is_made: Callable[[Any], bool],
        has_rows: Callable[[Any], bool],
        refuse: Callable[[str], NoReturn],
    ) -> None:
        super().__init__()
        self._is_made, self._has_rows, self._refuse = is_made, has_rows, refuse

    def _refuse_count(self) -> NoReturn:
        self._refuse(COUNTS_ROWS)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if name == "__get__":
            name = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        is_ours = _is_ours(sys._getframe(1))
        if name in ("view", "reshape") and self._has_rows(first) and not is_ours:
            args = self._with_inferred_rows(args)
        args, kwargs = tree_map(_plain, (args, kwargs or {}))
        if is_ours:  # our operators only check sizes, and are run again
            return func(*args, **kwargs)
        if name in ESCAPES and self._is_made(first):
            self._refuse(f"reads a tensor's data on the host, with {name}")
        if not self._has_rows(first):
            if name.endswith("_as") and name != "type_as" and self._has_rows(args[-1]):
                self._refuse_count()
            return func(*args, **kwargs)
        if name in ("__len__", "numel", "nelement", "nbytes"):
            self._refuse_count()
        if name in ("__getitem__", "__setitem__") and _cuts_rows(args[1], args[0].dim()):
            self._refuse("takes a slice of the rows")
        if name in ("shape", "size"):
            sizes = (WatchedSize(args[0].shape[0], self._refuse_count), *args[0].shape[1:])
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            return sizes if axis is None else sizes[axis]
        return func(*args, **kwargs)

    def _with_inferred_rows(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        rows: Tensor = args[0]
        sizes = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
        if not (sizes and getattr(sizes[0], "on_use", None) == self._refuse_count):
            if sizes and isinstance(sizes[0], int) and sizes[0] != -1:
                self._refuse("mixes rows, which it reshapes to a fixed number")
            return args
        rest = [operator.index(size) for size in sizes[1:]]
        missing = math.prod(rows.shape[1:]) // max(-math.prod(rest), 1)
        return rows, (-1, *(missing if size == -1 else size for size in rest))


def _plain(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(_plain(value.start), _plain(value.stop), _plain(value.step))
    if isinstance(value, torch.Size):
        return torch.Size(map(_plain, value))
    return operator.index(value) if isinstance(value, WatchedSize) else value


def _cuts_rows(index: Any, rank: int) -> bool:
    """PyTorch drops a slice that spans the example, so no operator would show it."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    if len(parts) > rank and parts[0] is Ellipsis:
        del parts[0]
    return bool(parts) and isinstance(parts[0], slice) and parts[0].stop is not None


def _is_ours(frame: Any) -> bool:
    while frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("voxtile."))
