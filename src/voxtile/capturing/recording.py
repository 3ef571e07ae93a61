"""Run a model once on an example, and keep what it did."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

from voxtile.capturing import interfaces
from voxtile.capturing.fusing import fused
from voxtile.capturing.interfaces import Sparse
from voxtile.capturing.recorder import NEW_SITES, Level, RecordedDomain, Recorder
from voxtile.capturing.tape import Call, Value, play, without_unused
from voxtile.sparse.geometry import Grid, within_limits
from voxtile.sparse.rulebook.domain import Domain
from voxtile.sparse.rulebook.traced import handle_of
from voxtile.sparse.tensor import checked_domain


class Output(NamedTuple):
    value: Value
    kind: type  # Tensor, or that of a sparse tensor


class Recording(NamedTuple):
    calls: list[Call]
    levels: list[Level]
    features: Value
    leaves: list[Any]  # of the model's result: each is an Output, or else always the same
    structure: TreeSpec
    grid: Grid
    pinned: list[int]  # the axes on which another scan's grid must agree with `grid`

    @property
    def wanted(self) -> list[Value]:
        return [leaf.value for leaf in self.leaves if isinstance(leaf, Output)]

    def play(self, features: Tensor, domains: list[Domain]) -> list[Tensor]:
        pairs = zip(self.levels, domains, strict=True)
        values = {level.handle: handle_of(domain) for level, domain in pairs}
        with torch.autocast(features.device.type, enabled=False):  # its casts are on the tape
            return play(self.calls, values | {self.features: features}, self.wanted)

    def grids(self, grid: Grid) -> list[Grid]:
        """Of each level, for an input of this grid."""
        grids = [within_limits(grid)]
        for _, _, parent, geometry, extra in self.levels[1:]:
            assert geometry is not None
            grids.append(within_limits(geometry.far_grid(grids[parent], extra)))
        return grids


def _leaf(result: Any, recorder: Recorder) -> tuple[Any, Tensor | None]:
    """How a part of the model's result is made again, and the tensor that it was this time."""
    if result is None or isinstance(result, str | float | bool):
        return result, None
    if isinstance(result, int | torch.SymInt):
        return int(result), None
    if isinstance(result, Sparse):
        domain, tensor = interfaces.domain_in(result), result.features
        if not isinstance(domain, RecordedDomain):
            recorder.refuse(NEW_SITES)
        if recorder.level_of(tensor) != recorder.level_at(domain.handle):
            recorder.refuse("returns features that do not come from their sites")
    elif isinstance(result, Tensor):
        tensor = result
    else:
        recorder.refuse(f"returns a {type(result).__name__}. Use tensors in lists, tuples or dicts")
    value = recorder.value_of(tensor)
    return (Output(value, type(result)), tensor) if isinstance(value, Value) else (tensor, None)


def _watch(model: Callable[[Any], Any], example: Sparse) -> tuple[Recorder, Any, Any, Tensor]:
    coords, grid, coords_dtype = interfaces.contents(example)
    # spconv's tensors may have sites outside the grid. Such scans do not run in the graph.
    inside = ((coords >= 0) & (coords < coords.new_tensor(grid))).all(1)
    domain = checked_domain(coords[inside].to(coords_dtype), grid)
    features = example.features[inside]
    own = features.clone()
    recorder = Recorder(domain, own)
    start: Any = recorder.start()
    with recorder.watching():
        results, structure = tree_flatten(model(interfaces.on(type(example), start, own)))
        found = [_leaf(result, recorder) for result in results]
    copies = [(leaf, None if tensor is None else tensor.clone()) for leaf, tensor in found]
    return recorder, copies, structure, features


def record(model: Callable[[Any], Any], example: Sparse) -> Recording:
    recorder, found, structure, features = _watch(model, example)
    recorder.refuse_if_kept()
    recording = Recording(
        *(recorder.calls, recorder.levels, recorder.features, [leaf for leaf, _ in found]),
        *(structure, recorder.domains[0].sites.grid, sorted(recorder.pinned)),
    )
    calls = without_unused(recording.calls, recording.wanted)
    repeated = recording._replace(calls=calls).play(features, recorder.domains)
    for again, first in zip(repeated, (t for _, t in found if t is not None), strict=True):
        if not torch.allclose(again, first, rtol=1e-3, atol=1e-5, equal_nan=True):
            recorder.refuse("computes outside PyTorch's operators, as an extension's kernel does")
    return recording._replace(calls=fused(calls, recording.wanted))
