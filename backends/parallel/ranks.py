"""The ranks of one `torchrun` job, and the channels between them."""

from __future__ import annotations

import itertools
import os
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from continuum.errors import BackendError, InvalidRequest
from continuum.transfer.distributed import DistributedConnection, host_store, join_gloo, reach_store

JOIN_SECONDS = 300.0

_numbers = itertools.count()


class Channel:
    """Bytes and rows between ranks, for one thread at a time."""

    def __init__(self, group: Any, timeout: float) -> None:
        self._group, self._timeout = group, timeout

    def _to(self, peer: int, timeout: float | None = None) -> DistributedConnection:
        if self._group is None:
            raise BackendError("the ranks have parted")
        return DistributedConnection(self._group, peer, timeout or self._timeout)

    def send(self, peer: int, data: bytes, timeout: float | None = None) -> None:
        self._to(peer, timeout).send(torch.tensor([len(data)]))
        if data:
            self._to(peer).send(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def recv(self, peer: int, timeout: float | None = None) -> bytearray:
        self._to(peer, timeout).recv(size := torch.tensor([0]))
        if data := bytearray(int(size)):
            self._to(peer).recv(torch.frombuffer(data, dtype=torch.uint8))
        return data

    def sum(self, own: NDArray[np.float32]) -> NDArray[np.float32]:
        """In the order of the ranks. A ring's order would depend on where in the batch a row is."""
        parts = np.empty((self._group.size(), *own.shape), np.float32)
        work = self._group.allgather([list(torch.from_numpy(parts))], [torch.from_numpy(own)])
        work.wait(timedelta(seconds=self._timeout))
        total: NDArray[np.float32] = parts[0]
        for part in parts[1:]:
            total += part
        return total

    def close(self) -> None:
        """Peers that are waiting for this rank hear of it."""
        self._group = None


class Ranks:
    """Rank `pp_index * tp + tp_index` of the job. Every rank must make one, with the same sizes."""

    def __init__(self, tp: int, pp: int, timeout: float) -> None:
        self.tp, self.pp, self.size = tp, pp, tp * pp
        self.rank = 0
        if self.size > 1:
            if (found := os.environ.get("WORLD_SIZE", "1")) != str(self.size):
                raise InvalidRequest(
                    f"tp={tp} and pp={pp} take {self.size} ranks, but this job has {found}; "
                    f"start it with torchrun --nproc-per-node {self.size}"
                )
            self.rank = int(os.environ["RANK"])
        job = f"continuum/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_numbers)}"

        def join(name: str, rank: int, size: int) -> Channel:
            if size == 1:
                return Channel(None, timeout)
            group = join_gloo(_store(), f"{job}/{name}", rank, size, max(timeout, JOIN_SECONDS))
            return Channel(group, timeout)

        self.steps = join("steps", self.rank, self.size)
        """For all that changes state, and the rows that pass from stage to stage."""
        self.reads = join("reads", self.rank, self.size)
        """For reading state that is finished, which need not wait for a step."""
        self.stage = join(f"tp{tp}pp{pp}/{self.rank // tp}", self.rank % tp, tp)

    def close(self) -> None:
        for channel in (self.steps, self.reads, self.stage):
            channel.close()


@cache
def _store() -> Any:
    """Where `torchrun` says to meet: its own store, or one that rank 0 is to host."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    is_host = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return (host_store if is_host else reach_store)(host, port, JOIN_SECONDS)
