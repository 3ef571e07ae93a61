"""Sites as `torch.compile` and `capture` see them: handles that registered operators pass along.

A handle is an empty tensor of shape [0, rows, batch_size, *shape]. Its storage keeps the real
domain, and so lives through the views and copies of metadata that a compiler makes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from voxtile.runtime.compiling import remembered
from voxtile.sparse.geometry import Geometry, Grid, far_grid, within_limits
from voxtile.sparse.rulebook.domain import Domain, Step


def _blank(like: Tensor, rows: Any, grid: Sequence[int]) -> Tensor:
    shape = 0, rows, *grid
    return torch.empty_strided(shape, (0,) * len(shape), dtype=torch.uint8, device=like.device)


def handle_of(domain: Domain) -> Tensor:
    handle = _blank(domain.sites.coords, domain.sites.rows, domain.sites.grid)
    handle.untyped_storage().domain = domain  # type: ignore[attr-defined]
    return handle


def domain_of(handle: Tensor) -> Domain:
    domain: Domain | None = getattr(handle.untyped_storage(), "domain", None)
    if domain is None:
        raise RuntimeError(
            "a compiled sparse network lost its sites: it cannot run with hooks that copy saved "
            "tensors, such as save_on_cpu"
        )
    return domain


# Rulebooks are built on demand, with host reads, so the compiler must not replay these operators.
_TAGS = [torch.Tag.cudagraph_unsafe]
_LIBRARY = torch.library.Library("voxtile", "FRAGMENT")


def operator(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    definition = torch.library.custom_op(
        f"voxtile::{name}", run, mutates_args=(), schema=schema, tags=_TAGS
    )
    definition.register_fake(fake)
    return definition


def bare_operator(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
) -> None:
    """For calls that autograd never follows. Dispatch then takes a third of the time."""
    _LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag, *_TAGS])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"voxtile::{name}", fake, lib=_LIBRARY)


def _flat(geometry: Geometry) -> list[int]:
    return [*geometry.kernel, *geometry.stride, *geometry.padding, *geometry.dilation]


@remembered
def geometry_of(*flat: int) -> Geometry:
    axes = len(flat) // 4
    return Geometry(*(flat[part * axes : (part + 1) * axes] for part in range(4)))


def _some_rows(*sources: Tensor) -> Any:
    is_empty = all(isinstance(rows := each.shape[1], int) and rows == 0 for each in sources)
    return 0 if is_empty else torch.library.get_ctx().new_dynamic_size()


def _enter(coords: Tensor, grid: Sequence[int]) -> Tensor:
    known = Domain.owning(coords)
    return handle_of(known or Domain.checked(coords, within_limits(tuple(grid))))


def _reach(near: Tensor, flat: Sequence[int], extra: Sequence[int] | None) -> Tensor:
    start, geometry = domain_of(near), geometry_of(*flat)
    step = start.coarser(geometry) if extra is None else start.finer(geometry, tuple(extra))
    return handle_of(step.domain)


def _fake_reach(near: Tensor, flat: Sequence[int], extra: Sequence[int] | None) -> Tensor:
    return _blank(
        near, _some_rows(near), far_grid(geometry_of(*flat), tuple(near.shape[2:]), extra)
    )


bare_operator(
    "sites",
    "(Tensor coords, SymInt[] grid) -> Tensor",
    _enter,
    lambda coords, grid: _blank(coords, coords.shape[0], grid),
)
bare_operator("reach", "(Tensor near, int[] geometry, int[]? extra) -> Tensor", _reach, _fake_reach)
bare_operator(
    "union",
    "(Tensor[] handles) -> Tensor",
    lambda handles: handle_of(Domain.union(*map(domain_of, handles))),
    lambda handles: _blank(handles[0], _some_rows(*handles), handles[0].shape[2:]),
)
bare_operator(
    "picked",
    "(Tensor handle, Tensor rows) -> Tensor",
    lambda handle, rows: handle_of(domain_of(handle).picked(rows)),
    lambda handle, rows: _blank(handle, rows.shape[0], handle.shape[2:]),
)
bare_operator(
    "coords",
    "(Tensor handle) -> Tensor",
    lambda handle: domain_of(handle).on_stream().coords.clone(),
    lambda handle: handle.new_empty(handle.shape[1], handle.dim() - 2, dtype=torch.int32),
)


class Route(NamedTuple):
    """A step as operators take it. It stands in for the rulebook of a traced step."""

    near: Tensor
    far: Tensor | None  # None for a submanifold step
    geometry: list[int]
    to_fine: bool

    def step(self) -> Step:
        near, geometry = domain_of(self.near), geometry_of(*self.geometry)
        if self.far is None:
            return near.submanifold(geometry)
        return near.onto(domain_of(self.far), geometry, self.to_fine)

    @property
    def rows(self) -> int:
        return (self.near if self.far is None else self.far).shape[1]


ROUTE = "Tensor near, Tensor? far, int[] geometry, bool to_fine"


class TracedDomain:
    """Has the methods of a Domain, and the attributes of its sites that checks read."""

    has_duplicates = False  # the operators see to them

    def __init__(self, handle: Tensor, coords_dtype: torch.dtype, origin: Any = None) -> None:
        self.handle, self.coords_dtype, self._origin = handle, coords_dtype, origin

    @staticmethod
    def at(coords: Tensor, grid: Grid, coords_dtype: torch.dtype) -> Domain:
        domain: Any = TracedDomain(torch.ops.voxtile.sites(coords, grid), coords_dtype)
        return domain  # type: ignore[no-any-return]

    def settled(self) -> Any:
        """What stands for these sites once they have left the compiled code."""
        return domain_of(self.handle)

    @property
    def sites(self) -> Self:
        return self

    def on_stream(self) -> Self:
        return self

    @property
    def rows(self) -> int:
        return self.handle.shape[1]

    @property
    def grid(self) -> Grid:
        return tuple(self.handle.shape[2:])

    @property
    def device(self) -> torch.device:
        return self.handle.device

    @property
    def coords(self) -> Tensor:
        coords: Tensor = torch.ops.voxtile.coords(self.handle)
        return coords

    def _made(self, handle: Tensor, origin: Any = None) -> Any:
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        # PyTorch's batch norm compiles only for rows that are known not to be 0 or, to train, 1.
        if not statically_known_true(handle.shape[1] == 0):
            torch._check(handle.shape[1] >= (2 if torch.is_grad_enabled() else 1))
        return TracedDomain(handle, self.coords_dtype, origin)

    def _step(self, far: Any, geometry: Geometry, to_fine: bool, is_subm: bool = False) -> Step:
        route: Any = Route(self.handle, None if is_subm else far.handle, _flat(geometry), to_fine)
        return Step(route, far, to_fine)

    def submanifold(self, geometry: Geometry) -> Step:
        return self._step(self, geometry, False, is_subm=True)

    def coarser(self, geometry: Geometry) -> Step:
        handle = torch.ops.voxtile.reach(self.handle, _flat(geometry), None)
        return self._step(self._made(handle, (self, geometry)), geometry, False)

    def finer(self, geometry: Geometry, extra: tuple[int, ...]) -> Step:
        handle = torch.ops.voxtile.reach(self.handle, _flat(geometry), extra)
        return self._step(self._made(handle), geometry, True)

    def onto(self, far: "TracedDomain", geometry: Geometry, to_fine: bool) -> Step:
        return self._step(far, geometry, to_fine)

    def is_coarser(self, fine: "TracedDomain", geometry: Geometry) -> bool:
        origin = self._origin
        if origin is not None and origin[0] is fine and origin[1] == geometry:
            return True
        return geometry.far_grid(fine.grid) == self.grid

    def union(self, *others: "TracedDomain") -> Any:
        return self._made(torch.ops.voxtile.union([each.handle for each in (self, *others)]))

    def picked(self, rows: Tensor) -> Any:
        return self._made(torch.ops.voxtile.picked(self.handle, rows))


def rows_operator(
    name: str, schema: str, run: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> None:
    """Register `run(rows, ...)`. It is cheap, so its backward pass runs it again under autograd."""

    def gradient(grad: Tensor, rows: Tensor, *arguments: Any) -> Tensor:
        tracked = torch._C._SetExcludeDispatchKeyGuard
        with tracked(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
            rows = rows.detach().requires_grad_()
            return torch.autograd.grad(run(rows, *arguments), rows, grad)[0].contiguous()

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))
        ctx.others = [Tensor if isinstance(each, Tensor) else each for each in inputs]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        inputs = [next(saved) if each is Tensor else each for each in ctx.others]
        return back(grad, *inputs), *[None] * (len(inputs) - 1)

    back = operator(
        f"{name}_backward",
        f"(Tensor grad, Tensor rows, {schema}) -> Tensor",
        gradient,
        lambda grad, rows, *_: rows.new_empty(rows.shape),
    )
    forward = operator(name, f"(Tensor rows, {schema}) -> Tensor", run, fake)
    forward.register_autograd(backward, setup_context=keep)
