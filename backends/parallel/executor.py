"""A group's ranks, seen from rank 0's engine as one device with one pool."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.device import Device
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.runners.executor import KernelExecutor
from continuum.backends.local.runners.protocol import Chunk, Runner
from continuum.backends.local.state_kind import Maker, StateKind
from continuum.backends.parallel.group import LOAD_SECONDS, Group
from continuum.backends.parallel.shard import Shard
from continuum.backends.parallel.sharding import Sharding
from continuum.backends.parallel.stats import GroupStats
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.transfer import CacheState


class GroupPool:
    """Every rank keeps its shard of a block under the block's one handle."""

    def __init__(self, group: Group, layout: CacheState, max_bytes: int) -> None:
        self._group, self.layout, self.number = group, layout, group.number(self)
        pools = [Shard(layout, rank, max_bytes).pool for rank in range(layout.num_ranks)]
        page_bytes, state_bytes = (sum(p.block_bytes[kind] for p in pools) for kind in (0, 1))
        self.block_bytes = (page_bytes, state_bytes)
        group.enqueue("map", self.number, asdict(layout), max_bytes)

    def copy(self, is_state: bool, source: int, destination: int) -> None:
        self._group.enqueue("copy", self.number, is_state, source, destination)

    def discard(self, is_state: bool, handle: int) -> None:
        self._group.enqueue("discard", self.number, is_state, handle)

    def synchronize(self) -> None:
        self._group.flush()

    def read(self, is_state: bool, handle: int) -> bytes:
        """As [layer][TP rank][its shard]."""
        tp = self.layout.tp
        shards = self._group.ask("read", self.number, is_state, handle, reads=True)
        return b"".join(
            np.stack([_rows(shard, layers) for shard in shards[pp * tp : (pp + 1) * tp]], 1).data
            for pp, layers in enumerate(self._layers(is_state))
            if layers
        )

    def write(self, is_state: bool, handle: int, data: bytes) -> None:
        layers, tp = self._layers(is_state), self.layout.tp
        stages = np.split(
            _rows(data, sum(layers) * tp).reshape(sum(layers), tp, -1), np.cumsum(layers)[:-1]
        )
        shards = [stage[:, t].tobytes() for stage in stages for t in range(tp)]
        self._group.ask("write", self.number, is_state, handle, data=shards)

    def transfer(
        self, sends: bool, link: dict[str, Any], peer: CacheState, state: dict[str, Any]
    ) -> int:
        """Moves state between each rank and the peer's, and counts the bytes of all."""
        command = ("transfer", self.number, sends, link, asdict(peer), state)
        return sum(map(int, self._group.ask(*command, reads=sends, seconds=link["timeout"])))

    def _layers(self, is_state: bool) -> Sequence[int]:
        state = self.layout.recurrent
        return state.layers_per_pp if state and is_state else self.layout.layers_per_pp


def _rows(data: bytes, count: int) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8).reshape(count, -1)


class GroupExecutor(KernelExecutor):
    def __init__(
        self, name: str, source: ModelSource, device: Device, group: Group, stats: GroupStats
    ) -> None:
        super().__init__(source, device)
        sharding = Sharding(self.arch, group.ranks.tp, group.ranks.pp)
        self.known_state_kind = StateKind(Maker.KERNELS, sharding.state_shape)
        self.layout = sharding.layout
        self.arithmetic = f"{device.numerics} tp{sharding.tp}"
        """What decides the bits of state. Stages do not: they only pass rows on."""
        self.group, self.stats, self.number = group, stats, group.number(self)
        identity = (source.fingerprint, device.numerics, *astuple(source.precision))
        self._unloaded: tuple[str | None, ...] = (name, *identity)
        self._loading_ranks = threading.Lock()

    def make_pool(self, spec: StateSpec, max_bytes: int) -> GroupPool:
        return GroupPool(self.group, self.layout, max_bytes)

    def make_runner(self, spec: StateSpec, pool: Pool) -> Runner:
        assert isinstance(pool, GroupPool)
        with self._loading_ranks:
            if self._unloaded:
                self.group.ask("load", self.number, *self._unloaded, seconds=LOAD_SECONDS)
                self._unloaded = ()
        return _GroupRunner(self, pool)


class _GroupRunner(Runner):
    def __init__(self, executor: GroupExecutor, pool: GroupPool) -> None:
        self._executor, self._pool = executor, pool

    def run(self, chunks: Sequence[Chunk], threads: int) -> NDArray[np.float32]:
        executor = self._executor
        logits = executor.group.step(executor.number, self._pool.number, chunks, threads)
        executor.stats.add(tokens_computed=sum(len(chunk.tokens) for chunk in chunks))
        return logits
