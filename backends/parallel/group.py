"""Rank 0 commands, and every rank executes, itself included. Only rank 0 allocates."""

from __future__ import annotations

import atexit
import itertools
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from continuum.backends.local.device import Device
from continuum.backends.local.runners.protocol import Chunk
from continuum.backends.parallel.ranks import Channel, Ranks
from continuum.backends.parallel.worker import Worker, pack_chunk
from continuum.errors import BackendError, InvalidRequest, describe
from continuum.transfer import TransferError

IDLE_SECONDS = 1e9
LOAD_SECONDS = 3600.0

_ERRORS = (InvalidRequest, TransferError, BackendError)
"""A command that raises one has left the ranks in step. An answer starts with its number, or 0."""


class Group:
    def __init__(self, tp: int, pp: int, device: Device, timeout: float) -> None:
        self.ranks = ranks = Ranks(tp, pp, timeout)
        self._worker, self._timeout = Worker(ranks, device), timeout
        self._followers = range(1, ranks.size)
        self._locks = {ranks.steps: threading.Lock(), ranks.reads: threading.Lock()}
        self._queued: deque[Sequence[Any]] = deque()
        self._numbers, self._pid = itertools.count(), os.getpid()
        self._failure: str | None = None
        if ranks.rank == 0 and self._followers:
            atexit.register(self.close)

    # On rank 0

    def number(self, owner: object) -> int:
        """A name for a model or a pool, which the ranks free when its owner is gone."""
        weakref.finalize(owner, self.enqueue, "free", number := next(self._numbers))
        return number

    def enqueue(self, *command: Any) -> None:
        """Queues a command to go before the next that changes state. It takes no lock."""
        self._queued.append(command)

    def flush(self) -> None:
        if self._queued and not self._failure:
            self.ask("wait")

    def step(
        self, model: int, pool: int, chunks: Sequence[Chunk], threads: int
    ) -> NDArray[np.float32]:
        packed = [pack_chunk(chunk) for chunk in chunks] if self._followers else []
        with self._broadcast(self.ranks.steps, ("step", model, pool, packed, threads)):
            return self._worker.run(model, pool, chunks, threads)

    def ask(
        self, *command: Any, reads: bool = False, data: Sequence[bytes] = (), seconds: float = 0
    ) -> list[bytes]:
        """Each rank's answer, or the first one's error. It may take `seconds` more than a step.

        `data` is a last argument for each rank.
        """
        channel = self.ranks.reads if reads else self.ranks.steps
        with self._broadcast(channel, command, data):
            answers = [self._answer([*command, *data[:1]])]
            answers += [bytes(channel.recv(r, self._timeout + seconds)) for r in self._followers]
        for rank, answer in enumerate(answers):
            if answer[0]:
                raise _ERRORS[answer[0] - 1](f"rank {rank}: " * bool(rank) + answer[1:].decode())
        return [answer[1:] for answer in answers]

    def close(self) -> None:
        """Lets the other ranks return from `follow`."""
        atexit.unregister(self.close)
        for channel in self._locks if self.ranks.rank == 0 else ():
            with suppress(BackendError), self._broadcast(channel, ("stop",)):
                pass
        self._failure = self._failure or "it has been closed"

    @contextmanager
    def _broadcast(
        self, channel: Channel, command: Sequence[Any], data: Sequence[bytes] = ()
    ) -> Iterator[None]:
        """An error within leaves the ranks out of step, which is the end of the group."""
        if os.getpid() != self._pid and self._followers:
            raise BackendError("a group of ranks does not follow a forked process")
        with self._locks[channel]:
            if self._failure:
                raise BackendError(f"this group of ranks takes no more work: {self._failure}")
            count = len(self._queued) if channel is self.ranks.steps else 0
            queued = [self._queued.popleft() for _ in range(count)]
            try:
                message = orjson.dumps([queued, command, bool(data)])
                for rank in self._followers:
                    channel.send(rank, message)
                    if data:
                        channel.send(rank, data[rank])
                for each in queued:
                    self._execute(each)
                yield
            except BaseException as error:
                if not self._followers:
                    raise
                self._failure = describe(error)
                self.ranks.close()
                if not isinstance(error, Exception):
                    raise
                raise BackendError(f"a rank has failed; restart the job ({error})") from error

    # On the others

    def follow(self) -> None:
        """Serves until rank 0 closes. A failure must end the process, so that its peers know."""
        ends: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def serve(channel: Channel) -> None:
            try:
                self._serve(channel)
                ends.put(None)
            except BaseException as error:
                ends.put(error)

        threads = [threading.Thread(target=serve, args=[c], daemon=True) for c in self._locks]
        for thread in threads:
            thread.start()
        for _ in threads:
            if error := ends.get():
                raise BackendError(f"rank {self.ranks.rank} ends: {describe(error)}") from error
        for thread in threads:
            thread.join()

    def _serve(self, channel: Channel) -> None:
        while True:
            queued, command, has_data = orjson.loads(channel.recv(0, IDLE_SECONDS))
            if command == ["stop"]:
                return
            if has_data:
                command.append(channel.recv(0))
            for each in queued:
                self._execute(each)
            if command[0] == "step":
                self._execute(command)
            else:
                channel.send(0, self._answer(command), IDLE_SECONDS)

    def _execute(self, command: Sequence[Any]) -> Any:
        return getattr(self._worker, command[0])(*command[1:])

    def _answer(self, command: Sequence[Any]) -> bytes:
        try:
            return b"\0" + bytes(self._execute(command) or b"")
        except _ERRORS as error:
            kind = next(n for n, kind in enumerate(_ERRORS, 1) if isinstance(error, kind))
            return bytes([kind]) + str(error).encode(errors="replace")
