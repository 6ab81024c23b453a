"""Run a training step as a CUDA graph, since launch overhead dominates the run time of its kernels."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphStep:
    """Wraps `step`: the first call captures it as a graph, and later calls replay that graph.

    `step` must launch the same kernels on every call, and must modify its state only in place.
    """

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self._step = step
        self._graph = torch.cuda.CUDAGraph()
        self._static_input: Tensor | None = None

    def __call__(self, batch: Tensor) -> None:
        if self._static_input is None:
            self._static_input = batch.clone()
            self._run_and_capture(self._static_input)
        else:
            self._static_input.copy_(batch)
            self._graph.replay()

    def _run_and_capture(self, batch: Tensor) -> None:
        """Run the step eagerly, then capture it. Capture executes nothing and forbids lazy initialization."""
        stream = _get_capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._step(batch)
            self._graph.capture_begin()
            self._step(batch)
            self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return a side stream, as the default cannot capture. It is shared, as cuBLAS allocates for each stream."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
