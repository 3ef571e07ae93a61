"""Watch the operators that a model runs, and keep those that a graph can repeat."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from voxtile.capturing import rowwise
from voxtile.capturing.sizes import SizeWatcher, WatchedSize
from voxtile.capturing.tape import Call, CaptureError, Value
from voxtile.epilogue import Epilogue
from voxtile.sparse.conv import operator as convolution
from voxtile.sparse.conv.running import multiply_rows
from voxtile.sparse.geometry import Geometry, Grid
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.rulebook.traced import TracedDomain, domain_of, geometry_of, handle_of

NEW_SITES = "makes sites of its own, where a graph has only those that its layers reach"


class Level(NamedTuple):
    """A set of sites: the input's, or those that a layer reaches from an earlier level."""

    handle: Value
    rows: int  # in the example
    parent: int = 0
    geometry: Geometry | None = None
    extra: tuple[int, ...] | None = None


class RecordedDomain(TracedDomain):
    """The model may read its grid. The graph then serves only grids that agree on those axes."""

    def __init__(
        self, handle: Tensor, dtype: torch.dtype, origin: Any, recorder: "Recorder"
    ) -> None:
        super().__init__(handle, dtype, origin)
        self._recorder = recorder
        shape = (recorder.watched(axis, size) for axis, size in enumerate(handle.shape[3:], 1))
        self._grid: Any = recorder.batch_size, *shape

    @property
    def grid(self) -> Grid:
        return self._grid  # type: ignore[no-any-return]

    def settled(self) -> Any:
        return self

    def _made(self, handle: Tensor, origin: Any = None) -> Any:
        return RecordedDomain(handle, self.coords_dtype, origin, self._recorder)

    def __getattr__(self, name: str) -> NoReturn:
        self._recorder.refuse("uses a sparse operator that needs the host, such as sample_voxels")


def _first_where_unused(handle: Tensor, values: Tensor) -> Tensor:
    return domain_of(handle).sites.first_where_unused(values)


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recorder(TorchDispatchMode):
    def __init__(self, domain: Domain, features: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.levels = [Level(Value(None), domain.sites.rows)]
        self.domains = [domain]
        self.pinned: set[int] = set()  # axes of the grid that the result depends on
        self.batch_size = self.watched(0, domain.sites.grid[0])  # shared by all levels
        self.features = Value(0, (features.dtype, *features.shape[1:]))
        self._numbers: list[Tensor] = []
        self._given_memory: set[int] = set()  # of the tensors that the model did not make
        self._varying = {self.features}  # the values that depend on the scan
        self._device, self._refusal = features.device, ""
        self._values = WeakIdKeyDictionary({features: self.features})

    def watched(self, axis: int, size: int) -> WatchedSize:
        return WatchedSize(size, partial(self.pinned.add, axis))

    def start(self) -> RecordedDomain:
        handle = handle_of(self.domains[0])
        self._values[handle] = self.levels[0].handle
        return RecordedDomain(handle, self.domains[0].coords_dtype, None, self)

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A weight that autocast had cast before would look like a constant.
        torch.clear_autocast_cache()
        with SizeWatcher(self._values.__contains__, self._has_rows, self.refuse), self:
            yield
        if self._refusal:  # the model caught it
            self.refuse(self._refusal)

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = reason
        raise CaptureError(f"the model cannot be captured: it {reason}")

    def refuse_if_kept(self) -> None:
        """Once the result is dropped, nothing that depends on the scan should be alive."""
        for is_collected in False, True:
            if is_collected:
                gc.collect()
            if self._varying.isdisjoint(self._values.values()):
                return
        self.refuse("keeps a tensor that it does not return, which later calls would leave stale")

    def value_of(self, tensor: Tensor) -> Value | Tensor:
        """A tensor that the model did not make, such as a weight, stands for itself."""
        return self._values.get(tensor, tensor)  # type: ignore[no-any-return]

    def level_at(self, handle: Tensor) -> int:
        if domain_of(handle) not in self.domains:
            self.refuse(NEW_SITES)
        return self.domains.index(domain_of(handle))

    def level_of(self, tensor: Any) -> int | None:
        return getattr(self.value_of(tensor), "level", None) if isinstance(tensor, Tensor) else None

    def _has_rows(self, tensor: Any) -> bool:
        return self.level_of(tensor) is not None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default and args[0].dim() == 0 and args[0].is_cpu:
            self._numbers.append(args[0])  # as in `rows[:, 0] = 1`
            return args[0]
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        tensors = [each for each in tensors if not any(each is number for number in self._numbers)]
        arguments, name = rowwise.named(func, args, kwargs), rowwise.name_of(func)
        edited = [
            arguments[each.name]
            for each in func._schema.arguments
            if each.alias_info is not None and each.alias_info.is_write
        ]
        self._check_beforehand(func, arguments, tensors, tree_leaves(edited))
        out = func(*args, **kwargs)
        results = tree_leaves(out)
        if any(
            isinstance(each, Tensor) and each.device != self._device
            for each in (*tensors, *results)
        ):
            self.refuse(f"uses the host's memory or another device's, in {name}")
        noted, noted_keywords = tree_map_only(Tensor, self.value_of, (tuple(args), kwargs))
        call = Call(func, noted, noted_keywords, [], bool(edited))
        if func is torch.ops.voxtile.reach.default:
            self._reach(out, *args)
            return out
        if func.namespace == "voxtile" and {"near", "handle"} & arguments.keys():
            level = self._on_sites(call, name, arguments)
        else:
            level = self._level_after(call, func, arguments, tensors, results[0])
            if level is not None and not all(map(self._has_rows, tree_leaves(edited))):
                self.refuse(f"writes rows into a tensor of a fixed size, in {name}")
        self._keep(call, results, level, name)
        return out

    def _keep(self, call: Call, results: list[Any], level: int | None, name: str) -> None:
        for place, each in enumerate(results):
            own = None if place and name == "native_batch_norm" else level
            if isinstance(each, Tensor):
                self._values[each] = Value(own, (each.dtype, *each.shape[1:]))
            call.outputs.append(self._values[each] if isinstance(each, Tensor) else None)
        is_from_scan = not (name.startswith("new_") or self._varying.isdisjoint(call.inputs()))
        if level is not None or is_from_scan:
            self._varying.update(filter(None, call.outputs))
        self.calls.append(call)

    def _check_beforehand(
        self, func: OpOverload, arguments: dict[str, Any], tensors: list[Tensor], edited: list[Any]
    ) -> None:
        name, tags = rowwise.name_of(func), func.tags
        if name == "index" and not {torch.bool, torch.uint8} & {each.dtype for each in tensors[1:]}:
            tags = []  # only a mask makes its size depend on data
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            self.refuse(f"reads a tensor's data on the host, in {name}")
        if func.namespace == "voxtile" and name in ("union", "picked"):
            self.refuse(NEW_SITES)
        if "batch_norm" in name and arguments.get("training") and self._has_rows(tensors[0]):
            self.refuse("mixes rows in a batch norm that has no running statistics to use")
        if torch.Tag.nondeterministic_seeded in tags and arguments.get("dropout_p") != 0:
            self.refuse(f"draws random numbers, in {name}")
        self._given_memory.update(_memory(each) for each in tensors if each not in self._values)
        if any(
            each not in self._values or _memory(each) in self._given_memory
            for each in edited
            if each is not None
        ):
            self.refuse(f"edits a tensor that outlives the call, in {name}")

    def _reach(self, handle: Tensor, near: Tensor, flat: list[int], extra: Any = None) -> None:
        domain = domain_of(handle)
        if domain not in self.domains:
            way = self.level_at(near), geometry_of(*flat), None if extra is None else tuple(extra)
            self.domains.append(domain)
            self.levels.append(Level(Value(None), domain.sites.rows, *way))
        self._values[handle] = self.levels[self.level_at(handle)].handle

    def _on_sites(self, call: Call, name: str, arguments: dict[str, Any]) -> int | None:
        """The level of the result of one of our own operators."""
        near = self.level_at(arguments["near" if "near" in arguments else "handle"])
        level = near if arguments.get("far") is None else self.level_at(arguments["far"])
        for key, expected in ("rows", near), ("residual", level):
            if arguments.get(key) is not None and self.level_of(arguments[key]) != expected:
                self.refuse("gives a sparse layer features that do not come from its sites")
        others = (value for key, value in arguments.items() if key not in ("rows", "residual"))
        if any(map(self._has_rows, others)):
            self.refuse("mixes rows, which it uses as a layer's weights")
        if name in ("convolve", "convolve_tracked"):
            call.function, call.args = convolution.run, convolution.grouped(*call.args)
        if name in ("dense", "pool_samples"):
            self.pinned.update(range(len(self.domains[0].sites.grid) if name == "dense" else 1))
            return None
        return level

    def _level_after(
        self,
        call: Call,
        func: OpOverload,
        arguments: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> int | None:
        """The level of the result of an operator that knows nothing of sites."""
        name = rowwise.name_of(func)
        levels = {level for each in tensors if (level := self.level_of(each)) is not None}
        if not levels or name.startswith("new_"):  # whose sizes are given
            return None
        level = levels.pop()
        if levels:
            self.refuse(f"mixes the rows of different sites, in {name}")
        lookup = rowwise.looked_up(func, arguments)
        if lookup is not None and not self._has_rows(lookup[0]):
            # What the unused rows hold need not be an index into the table.
            table, indices, safe = *map(self.value_of, lookup), Value(level)
            self.calls.append(
                Call(_first_where_unused, (self.levels[level].handle, indices), {}, [safe])
            )
            call.function, call.args, call.kwargs = Tensor.__getitem__, (table, safe), {}
        elif not (
            isinstance(out, Tensor)
            and out.shape[:1] == (self.levels[level].rows,)
            and rowwise.is_rowwise(func, arguments, tensors, out, self._has_rows)
        ):
            self.refuse(f"mixes rows, or is not known to keep them apart, in {name}")
        elif name in rowwise.RESHAPES:
            call.args = call.args[0], [-1, *out.shape[1:]]
        elif (
            func is torch.ops.voxtile.matmul.default and getattr(arguments["bias"], "ndim", 1) == 1
        ):
            rows, matrix, bias, relu, _ = call.args
            call.function, call.args = multiply_rows, (rows, matrix, Epilogue(bias, relu=relu))
        return level
