"""The parts of capturing that only a GPU has: the graph, and branches within it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Graph:
    """Holds the result of `run`, which each replay writes again."""

    def __init__(self, run: Callable[[], Any], device: torch.device) -> None:
        self._graph, self._read = torch.cuda.CUDAGraph(), torch.cuda.Event()
        with torch.cuda.device(device):
            # The first run compiles and loads kernels, which a capture must not do.
            run()
            torch.cuda.synchronize()
            stream = torch.cuda.Stream()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self.result = run()
        self._device = device

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For using its buffers. The last caller may have done so on another stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._read)
        try:
            yield
        finally:
            self._read.record(stream)

    def replay(self) -> None:
        self._graph.replay()


class Branch:
    """Work that waits only for the given branches, and not for the layers before it.

    Rulebooks depend on coordinates alone, so they all start early and fill idle parts of the chip.
    """

    def __init__(self, *after: "Branch") -> None:
        self._stream = torch.cuda.Stream(priority=-1)
        self._done = torch.cuda.Event()
        if not after:
            self._stream.wait_stream(torch.cuda.current_stream())
        for branch in after:
            self._stream.wait_event(branch._done)

    @contextmanager
    def working(self, joins: bool = True) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield
            self._done.record()
        if joins:
            self.join()

    def join(self) -> None:
        """What follows on the caller's stream waits for the work so far."""
        torch.cuda.current_stream().wait_event(self._done)
