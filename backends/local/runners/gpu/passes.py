"""Forward passes on the Triton kernels. Small ones are replayed as graphs.

Python takes longer to launch a small pass's kernels than the GPU takes to run them. That holds
for decoding, and for the few tokens that follow a reused prefix, so both are captured.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuum.backends.local.kernels.gpu import Graph
from continuum.backends.local.kernels.triton import TritonKernels
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.local.models.decoder import Batch, Decoder
from continuum.backends.local.runners.gpu.inputs import Extent, Inputs
from continuum.errors import describe, warn

MAX_GRAPH_ROWS = 256
MAX_GRAPH_WORDS = 1 << 20
MAX_GRAPHS = 64


@dataclass
class _Seen:
    inputs: Inputs
    has_run: bool = False
    graph: Graph | None = None


class Passes:
    """For one decoder on one pool. Call it inside `gpu.working()`."""

    def __init__(self, decoder: Decoder, arch: Architecture) -> None:
        kernels = getattr(decoder.kernels, "base", decoder.kernels)  # an adapter's wrap them
        assert isinstance(kernels, TritonKernels)
        self.decoder, self._kernels, self._gpu = decoder, kernels, kernels.gpu
        self._shape = arch.attention
        self.captures = arch.experts is None  # a row's experts are chosen on the host
        self.counts: Counter[str] = Counter()
        """How many passes were "launched" from Python, "captured", and "replayed"."""
        self._seen: OrderedDict[Extent, _Seen] = OrderedDict()
        with self._gpu.working():
            self._buffer = torch.empty(MAX_GRAPH_WORDS, dtype=torch.int32, device=self._gpu.device)

    def __call__(self, batch: Batch) -> NDArray[np.float32]:
        extent, logits = Extent.of(batch), None
        if self.captures and extent.rows <= MAX_GRAPH_ROWS and not batch.features:
            logits = self._padded(batch, extent.rounded())
        if logits is None:
            inputs = self._inputs(batch, extent)
            logits = self._launch(batch, inputs, self._gpu.upload(inputs.pack(batch)))
        return self._gpu.download(logits[: extent.logit_rows])()

    def _inputs(self, batch: Batch, extent: Extent) -> Inputs:
        return Inputs(extent, self._shape, batch.positions.cos.shape[1])

    def _launch(self, batch: Batch, inputs: Inputs, packed: Tensor) -> Tensor:
        self.counts["launched"] += 1
        logits: Tensor = self.decoder.logits(inputs.unpack(packed, batch, self._kernels))
        return logits

    def _padded(self, batch: Batch, extent: Extent) -> Tensor | None:
        """The first pass of an extent compiles and loads its kernels; the second is captured.

        A pass changes recurrent state, so none is run merely to warm up.
        """
        if (seen := self._seen.get(extent)) is None:
            seen = self._seen[extent] = _Seen(self._inputs(batch, extent))
        self._seen.move_to_end(extent)
        if len(self._seen) > MAX_GRAPHS:
            self._seen.popitem(last=False)
        packed = seen.inputs.pack(batch)
        if len(packed) > len(self._buffer):
            return None
        self._gpu.upload(packed, self._buffer[: len(packed)])
        if seen.has_run and not seen.graph:
            seen.graph = self._capture(seen.inputs.unpack(self._buffer, batch, self._kernels))
        if seen.graph:
            self.counts["replayed"] += 1
            return seen.graph.replay()
        logits = self._launch(batch, seen.inputs, self._buffer)
        seen.has_run = True
        return logits

    def _capture(self, batch: Batch) -> Graph | None:
        beside = next((seen.graph for seen in self._seen.values() if seen.graph), None)
        try:
            graph = self._gpu.capture(partial(self.decoder.logits, batch), beside)
        except RuntimeError as error:  # out of memory too: a graph's memory is apart from the rest
            self.captures = False
            self._seen.clear()
            warn(f"no CUDA graph could be captured ({describe(error)}). Decoding will be slower.")
            return None
        self.counts["captured"] += 1
        return graph
