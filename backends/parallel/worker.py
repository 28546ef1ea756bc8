"""What every rank does at rank 0's word. Each public method is a command, with JSON arguments."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.device import Device
from continuum.backends.local.loading import find_source
from continuum.backends.local.loading.precision import Precision
from continuum.backends.local.models.architecture import read_architecture
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.runners.protocol import Chunk, Runner
from continuum.backends.parallel.ranks import Ranks
from continuum.backends.parallel.shard import Shard
from continuum.backends.parallel.sharding import Sharding
from continuum.backends.parallel.stage import Stage
from continuum.backends.standalone import FactsInMemory, different_files
from continuum.context import GdnCachePlan
from continuum.errors import InvalidRequest
from continuum.transfer import (
    BufferManager,
    CacheState,
    TransferError,
    TransferSession,
    create_cache_formatter,
)
from continuum.transfer.distributed import DistributedConnection, join_gloo, reach_store


def pack_chunk(chunk: Chunk) -> list[Any]:
    """An image's rows stay on rank 0, which embeds."""
    plan, places = chunk.plan, None if chunk.places is None else chunk.places.tolist()
    steps = (plan.restore_key, plan.capture_points, plan.evict_keys)
    return [chunk.tokens, chunk.start, chunk.pages, chunk.state, steps, chunk.num_logits, places]


def _unpack_chunk(packed: list[Any]) -> Chunk:
    tokens, start, pages, state, steps, num_logits, places = packed
    places = places and np.array(places, np.int32)
    return Chunk(tokens, start, pages, state, GdnCachePlan(*steps), num_logits, places)


class Worker:
    def __init__(self, ranks: Ranks, device: Device) -> None:
        self._ranks, self._device, self._facts = ranks, device, FactsInMemory()
        self._stages: dict[int, Stage] = {}
        self._shards: dict[int, Shard] = {}
        self._runners: dict[tuple[int, int], Runner] = {}
        self._links: tuple[dict[str, Any], dict[str, Any]] = ({}, {})  # by whether we send
        self._buffers = BufferManager(count=2)

    # Models

    def load(
        self, model: int, name: str, fingerprint: str, numerics: str, *precision: str | None
    ) -> None:
        if numerics != self._device.numerics:
            raise InvalidRequest(f"its kernels are {self._device.numerics}, not {numerics}")
        source = find_source(name).identify(self._facts).held_at(Precision(*precision))
        if source.fingerprint != fingerprint:
            raise InvalidRequest(different_files(name))
        sharding = Sharding(read_architecture(source), self._ranks.tp, self._ranks.pp)
        self._stages[model] = Stage(source, self._device.load_kernels(), sharding, self._ranks)
        source.check_unchanged()

    def step(self, model: int, pool: int, chunks: list[Any], threads: int) -> None:
        self.run(model, pool, [_unpack_chunk(chunk) for chunk in chunks], threads)

    def run(
        self, model: int, pool: int, chunks: Sequence[Chunk], threads: int
    ) -> NDArray[np.float32]:
        """Rank 0's side of `step`."""
        stage, shard = self._stages[model], self._shards[pool]
        if (model, pool) not in self._runners:
            self._runners[model, pool] = self._device.make_runner(
                cast(Decoder, stage), stage.arch, shard.spec, shard.pool
            )
        if not shard.has(True):
            chunks = [chunk._replace(state=None) for chunk in chunks]
        return self._runners[model, pool].run(chunks, threads)

    def free(self, number: int) -> None:
        """A model or a pool: they are numbered together."""
        self._stages.pop(number, None)
        self._shards.pop(number, None)
        self._runners = {key: runner for key, runner in self._runners.items() if number not in key}

    # Pools

    def map(self, pool: int, layout: dict[str, Any], max_bytes: int) -> None:
        self._shards[pool] = Shard(CacheState.from_dict(layout), self._ranks.rank, max_bytes)

    def copy(self, pool: int, is_state: bool, source: int, destination: int) -> None:
        if (shard := self._shards[pool]).has(is_state):
            shard.pool.copy(is_state, source, destination)

    def discard(self, pool: int, is_state: bool, handle: int) -> None:
        if (shard := self._shards[pool]).has(is_state):
            shard.pool.discard(is_state, handle)

    def read(self, pool: int, is_state: bool, handle: int) -> bytes:
        return self._shards[pool].pool.read(is_state, handle)

    def write(self, pool: int, is_state: bool, handle: int, data: bytes) -> None:
        self._shards[pool].pool.write(is_state, handle, data)

    def wait(self) -> None:
        """Its answer says that all earlier commands have been executed."""

    # Transfers

    def transfer(
        self,
        pool: int,
        sends: bool,
        link: dict[str, Any],
        peer: dict[str, Any],
        state: dict[str, Any],
    ) -> bytes:
        """Sends or receives this rank's share, and gives the number of bytes.

        A link is a process group of the sender's ranks and then the receiver's.
        """
        shard, theirs, rank = self._shards[pool], CacheState.from_dict(peer), self._ranks.rank
        first, first_peer = (0, self._ranks.size) if sends else (theirs.num_ranks, 0)
        links = self._links[sends]
        for name in links.keys() - link["living"]:
            del links[name]
        # Taken out, so that a failure closes it and the peers hear at once.
        group = links.pop(link["name"], None) or _join(
            link, first + rank, self._ranks.size + theirs.num_ranks
        )
        session = TransferSession(
            {
                other: DistributedConnection(group, first_peer + other, link["timeout"])
                for other in range(theirs.num_ranks)
            },
            *(shard.layout, rank, theirs),
            **{**state, "keys": [bytes.fromhex(key) for key in state["keys"]]},
        )
        formatter = create_cache_formatter(shard.manager(), [self._buffers])
        (formatter.format if sends else formatter.unformat)(session)
        links[link["name"]] = group
        return b"%d" % session.bytes_moved


def _join(link: dict[str, Any], rank: int, size: int) -> Any:
    """On a thread of its own: torch's store would wait for ever for a host that has stalled."""
    joined: Future[Any] = Future()

    def join() -> None:
        try:
            store = reach_store(link["host"], link["port"], link["timeout"])
            joined.set_result(join_gloo(store, link["name"], rank, size, link["timeout"]))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=join, name="continuum-link", daemon=True).start()
    try:
        return joined.result(link["timeout"])
    except TimeoutError:
        raise TransferError(f"the ranks did not meet in {link['timeout']:g} s") from None
