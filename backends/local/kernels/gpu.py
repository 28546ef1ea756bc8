"""All that is asked of CUDA itself: a queue of work, copies to and from it, and graphs.

`Gpu` does the same on the host, at once, so that what is built on it also runs with no GPU.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuum.backends.local.kernels.quantised import Weight, join_plain
from continuum.concurrency import ForkSafe
from continuum.errors import BackendError


@dataclass(frozen=True)
class Graph:
    """Work that was recorded, but not run. Its result is valid until any graph is replayed."""

    replay: Callable[[], Tensor]
    memory: Any = None


class Gpu(ForkSafe):
    """All work goes through one queue, so its order is the order in which `working` was entered."""

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        super().__init__(lock_rank=4)
        self.device, self.dtype = torch.device(device), dtype
        """`dtype` is that of weights, pages and the inputs of products."""
        self.processors = 1

    @contextmanager
    def working(self) -> Iterator[None]:
        """Every method but `synchronize`, and every kernel, must be called inside this."""
        with self.lock, self._queue():
            try:
                yield
            except torch.OutOfMemoryError as error:
                # With no cause, since its traceback would keep the failed work's tensors alive.
                raise BackendError(
                    f"{self.device} is out of memory. It must hold the weights, the whole `memory` "
                    f"budget and a step of `step_tokens`; lower one of them. ({error})"
                ) from None

    def _queue(self) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")  # rows that only pad a batch may hold anything

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def _mark(self) -> Callable[[], object]:
        """Returns what waits for the work that the current queue has been given so far."""
        return lambda: None

    def _side_queue(self) -> AbstractContextManager[object]:
        return nullcontext()

    def upload(self, values: NDArray[Any], into: Tensor | None = None) -> Tensor:
        """Returns before the copy has ended, but `values` may be changed at once."""
        staged = self._staging(values.shape, getattr(torch, values.dtype.name))
        staged.numpy()[...] = values
        if into is None:
            into = torch.empty_like(staged, device=self.device)
        return into.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor, *, aside: bool = False) -> Callable[[], NDArray[Any]]:
        """Starts a copy, and returns what waits for it, which may be called outside `working`.

        Later work does not wait for a copy `aside`, so it must not write to that tensor.
        """
        staged = self._staging(tensor.shape, tensor.dtype)
        with self._side_queue() if aside else nullcontext():
            staged.copy_(tensor, non_blocking=True)
            wait = self._mark()

        def finish(_kept_from_reuse: Tensor = tensor) -> NDArray[Any]:
            wait()
            return staged.numpy()

        return finish

    def synchronize(self) -> None:
        """Waits for all work so far."""

    def capture(self, work: Callable[[], Tensor], beside: Graph | None) -> Graph:
        """`work` must have run before, and read nothing from the host. It shares the memory of
        its temporaries with the graph `beside`."""
        return Graph(work)


class CudaGpu(Gpu):
    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}", torch.bfloat16)
        self.processors = torch.cuda.get_device_properties(index).multi_processor_count
        self._main, self._side, self._recording = (torch.cuda.Stream(index) for _ in range(3))

    @contextmanager
    def _queue(self) -> Iterator[None]:
        # Triton launches on the thread's current device and stream, whatever its arguments.
        with torch.cuda.device(self.device), torch.cuda.stream(self._main):
            yield

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Torch caches pinned memory, and hands none out again while a copy still uses it.
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def _mark(self) -> Callable[[], object]:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def _side_queue(self) -> AbstractContextManager[object]:
        self._side.wait_stream(self._main)
        return torch.cuda.stream(self._side)

    def synchronize(self) -> None:
        self._main.synchronize()

    def capture(self, work: Callable[[], Tensor], beside: Graph | None) -> Graph:
        # Not torch.cuda.graph, which would stop the whole device and empty torch's caches. The
        # stream is not the main one, which other threads may wait for meanwhile.
        graph, memory = torch.cuda.CUDAGraph(), beside.memory if beside else None
        with _no_collection(), torch.cuda.stream(self._recording):
            graph.capture_begin(pool=memory, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return Graph(replay, graph.pool())


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing some other graph in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_opening = ForkSafe(lock_rank=-1)


def open_gpu(index: int | None) -> Gpu:
    """The process's one `Gpu` for a GPU, or with None, for the host."""
    with _opening.lock:
        return _open(index)


@cache
def _open(index: int | None) -> Gpu:
    if index is None:
        return Gpu()
    try:
        return CudaGpu(index)
    except (AssertionError, RuntimeError) as error:
        raise BackendError(
            f"torch cannot use cuda:{index} ({error}); LocalBackend(device='cpu') does without it"
        ) from None


class GpuArrays:
    """The part of the kernels' interface that moves arrays. A GPU shares no memory with NumPy."""

    threads = 1  # not used

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def matrix(self, *parts: Weight) -> Tensor:
        weight = join_plain(parts)
        with self.gpu.working():
            return weight.contiguous().to(self.gpu.device, self.gpu.dtype, copy=True)

    def array(self, values: NDArray[np.float32] | Tensor) -> Tensor:
        if isinstance(values, Tensor):
            return values
        with self.gpu.working():
            return self.gpu.upload(values)

    def to_numpy(self, array: Tensor) -> NDArray[np.float32]:
        with self.gpu.working():
            return self.gpu.download(array.float().contiguous())()

    def empty(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self.gpu.device)
