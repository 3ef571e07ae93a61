"""`capture`, and the callable that it returns."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxtile.capturing import interfaces
from voxtile.capturing.interfaces import Sparse
from voxtile.capturing.recording import record
from voxtile.capturing.snapshot import Snapshot
from voxtile.capturing.tape import CaptureError
from voxtile.runtime import device
from voxtile.runtime.compiling import untraced
from voxtile.sparse.geometry import MAX_SITES


def _traits(x: Sparse) -> tuple[Any, ...]:
    """What a graph is made for, besides sizes."""
    (_, grid, coords_dtype), rows = interfaces.contents(x), x.features
    precision = device.product_dtype(rows), device.tf32_allowed()
    return type(x), rows.dtype, rows.shape[1:], rows.device, len(grid), coords_dtype, *precision


def _chip(x: Sparse) -> device.Chip | None:
    return None if x.features.dtype == torch.float64 else device.kernel_chip(x.features.device)


class Captured:
    """Call it as the model. `captures` counts the graphs that it has made."""

    def __init__(self, model: Callable[[Any], Any], example: Sparse, capacity: int | None) -> None:
        self.model, self.captures = model, 0
        self._program: Any = None
        self._traits: tuple[Any, ...] = ()
        self._lock = threading.Lock()
        _traits(example)
        if _chip(example) is not None:
            self._capture(example, capacity)

    @property
    def capacity(self) -> int | None:
        """The most input rows that the graph takes, or None where there is no graph."""
        return None if self._program is None else int(self._program.rooms[0].rows)

    def _capture(self, x: Sparse, capacity: int | None = None) -> None:
        if isinstance(self.model, nn.Module) and self.model.training:
            raise CaptureError("the model is in training mode: call model.eval() first")
        programs, rows = device.kernels("capturing.program"), x.features.shape[0]
        with torch.inference_mode(False), torch.no_grad():
            recording = record(self.model, x)
            earlier = [] if self._program is None else self._program.rooms
            capacity = max(capacity or math.ceil(rows * programs.ROW_HEADROOM), rows)
            rooms = programs.rooms_for(recording, capacity, earlier)
            self._program, self._traits = None, ()  # its memory may be needed
            self._program = programs.Program(recording, rooms, x, _chip(x))
        self._snapshot, self._traits = Snapshot(self.model, recording.calls), _traits(x)
        self.captures += 1

    @untraced
    def __call__(self, x: Sparse) -> Any:
        traits = _traits(x)
        with torch.no_grad(), self._lock:
            if _chip(x) is None or x.features.shape[0] == 0:
                return self.model(x)
            programs = device.kernels("capturing.program")
            try:
                if traits == self._traits:
                    return self._program(x, self._snapshot.is_current)
            except programs.Irregular:
                return self.model(x)
            except programs.Overflow:
                pass
            self._capture(x)
            try:
                return self._program(x, self._snapshot.is_current)
            except programs.Irregular:
                return self.model(x)


def capture(model: Callable[[Any], Any], example: Sparse, capacity: int | None = None) -> Captured:
    """Inference as one CUDA graph, rulebooks included, for any scan like `example`.

    `capacity` is the number of input rows to make room for, by default a quarter more than the
    example has. A scan that overflows a buffer is captured again with larger ones. A model that a
    graph could not repeat raises CaptureError. Without a GPU, the model runs as it is.
    """
    if capacity is not None and not (isinstance(capacity, int) and 0 < capacity <= MAX_SITES):
        raise ValueError(f"capacity must be an integer in 1..2**29, got {capacity!r}")
    return Captured(model, example, capacity)
