"""From a model string to its backend and identity."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from continuum.errors import CacheMiss, ContinuumError
from continuum.protocols import Backend
from continuum.registry import BackendRegistry

if TYPE_CHECKING:
    from continuum.store.rows.facts import FactRows

_IDENTITIES_KEPT = 16
_MAX_FACTS = 4096
_IDENTITIES_OF = "identities of "


class ModelDirectory:
    """It also remembers what each string has stood for, and is the backends' `Facts`."""

    def __init__(self, backends: BackendRegistry, rows: FactRows | None = None) -> None:
        self.backends, self.rows = backends, rows
        self._facts: dict[str, str] = {}
        self._current: dict[str, str] = {}
        self._former: dict[str, list[str]] = {}

    def recall(self, key: str) -> str | None:
        return (self.rows.get(key) if self.rows else None) or self._facts.get(key)

    def remember(self, key: str, value: str) -> None:
        if len(self._facts) >= _MAX_FACTS:
            self._facts.clear()
            self._current.clear()
            self._former.clear()
        self._facts[key] = value
        if self.rows:
            self.rows.put(key, value)

    def facts(self) -> dict[str, str]:
        return {**self._facts, **(self.rows.items() if self.rows else {})}

    def in_use(self) -> dict[str, str]:
        """The identity of each model that has been resolved."""
        return self._current.copy()

    def former(self, model: str) -> list[str]:
        """What a resolved string stood for before."""
        return self._former.get(model, [])

    def identities(self, model: str) -> list[str]:
        """All that this string has stood for, the newest last."""
        return (self.recall(_IDENTITIES_OF + ascii(model)) or "").splitlines()

    def resolve(
        self, model: str, offline: bool, given: Backend | str | None = None
    ) -> tuple[Backend | None, str]:
        """Offline, a model that is not here has no backend, and its last known identity."""
        try:
            name = model.partition(":")[2]
            if isinstance(given, str):
                backend, fingerprint = None, given
            else:
                backend = given or self.backends.resolve(model)[0]
                fingerprint = backend.identify(name, self, offline)
            identity = model.removesuffix(name) + fingerprint
        except ContinuumError as error:
            if not offline:
                raise
            if known := self.identities(model):
                return None, known[-1]
            raise CacheMiss(f"no reply of {model!r} is stored, and {error}") from error
        if self._current.get(model) != identity:
            self._file(model, identity)
        return backend, identity

    def _file(self, model: str, identity: str) -> None:
        known = self.identities(model)
        former = [old for old in known if old != identity]
        if known[-1:] != [identity]:
            self._remember_identities(_IDENTITIES_OF + ascii(model), [*former, identity])
        self._current[model], self._former[model] = identity, former

    def _remember_identities(self, key: str, identities: list[str]) -> None:
        self.remember(key, "\n".join(identities[-_IDENTITIES_KEPT:]))

    def refile(self) -> None:
        """After an outage: tells the store of the models that were first used during it."""
        self._facts.clear()
        for model, identity in self.in_use().items():
            self._file(model, identity)

    def adopt(self, other: ModelDirectory, wanted: Collection[str]) -> None:
        """Learns another's names for these identities. What a name stands for here stays newest."""
        for key, value in other.facts().items():
            new = [identity for identity in value.splitlines() if identity in wanted]
            if new and key.startswith(_IDENTITIES_OF):
                own = (self.recall(key) or "").splitlines()
                self._remember_identities(key, [*(one for one in new if one not in own), *own])
