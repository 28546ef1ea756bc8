"""What a session lends to a backend, for an engine that serves another process's session."""

from __future__ import annotations

import os
import socket

from continuum.backends.local.loading.adapter import split_name
from continuum.concurrency import Cancellation
from continuum.context import KVCacheIndex
from continuum.errors import InvalidRequest
from continuum.policy import ReusePolicy
from continuum.protocols import Backend, Context


class FactsInMemory:
    def __init__(self) -> None:
        self._facts: dict[str, str] = {}

    def recall(self, key: str) -> str | None:
        return self._facts.get(key)

    def remember(self, key: str, value: str) -> None:
        self._facts[key] = value


class Standalone:
    def __init__(self, backend: Backend, memory: int | str) -> None:
        self.cache = KVCacheIndex(max_entries=2**31, memory=memory)
        self._backend, self._facts = backend, FactsInMemory()

    def identify(self, model: str) -> str:
        return self._backend.identify(model, self._facts, False)

    def context(self, model: str, identity: str, namespace: str) -> Context:
        """`identity` is the caller's for the model, which must mean the same files here."""
        if not identity.endswith(self.identify(model)):
            raise InvalidRequest(different_files(model))
        return Context(identity, namespace, ReusePolicy(), self.cache, None, Cancellation())


def portable_name(model: str) -> str:
    """A name that does not depend on this process's working directory."""
    if names := split_name(model):
        return "+".join(map(portable_name, names))
    if os.path.isdir(model):  # noqa: PTH112
        return os.path.realpath(model)
    is_here = os.path.isfile(model) or os.path.isdir(model.rpartition(":")[0])  # noqa: PTH112, PTH113
    return os.path.abspath(model) if is_here else model  # noqa: PTH100


def different_files(model: str) -> str:
    return f"the files of {model!r} on {socket.gethostname()} differ from the caller's"
