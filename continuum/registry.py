"""Finds the backend of a model string."""

from __future__ import annotations

import threading
from functools import cached_property
from typing import TYPE_CHECKING

from continuum.errors import BackendError, InvalidRequest, describe
from continuum.protocols import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "continuum.backends"


class BackendRegistry:
    """Backends by name. Installed ones are found through entry points when first named."""

    def __init__(self) -> None:
        self._backends: dict[str, Backend] = {}
        self._lock = threading.Lock()

    def register(self, name: str, backend: Backend) -> None:
        """Adds a backend, or replaces the one of that name."""
        if not isinstance(name, str) or not name or ":" in name:
            raise InvalidRequest(f"a backend's name must be text without a colon, not {name!r}")
        methods = ("identify", "submit", "probe", "foresee")
        if isinstance(backend, type) or not all(hasattr(backend, m) for m in methods):
            raise InvalidRequest(
                f"{backend!r} is not a backend; wrap a function in FunctionBackend, "
                "or pass an instance of a subclass of continuum.Backend"
            )
        self._backends[name] = backend

    def resolve(self, model: str) -> tuple[Backend, str]:
        """Splits "backend:name" into the backend and the name."""
        prefix, _, name = model.partition(":")
        if not prefix or not name:
            raise InvalidRequest(
                f"model must be 'backend:name', such as 'hf:HuggingFaceTB/SmolLM2-135M-Instruct', "
                f"not {model!r}"
            )
        backend = self._backends.get(prefix)
        return self._discover(prefix) if backend is None else backend, name

    def find(self, model: str) -> Backend | None:
        """The model's backend, if it is already here."""
        return self._backends.get(model.partition(":")[0])

    @cached_property
    def _installed(self) -> EntryPoints:
        """Looked for once: a replay asks on every call for a backend that it may not have."""
        from importlib.metadata import entry_points

        return entry_points(group=ENTRY_POINT_GROUP)

    def _discover(self, name: str) -> Backend:
        with self._lock:
            if name not in self._backends:
                installed = self._installed
                if name not in installed.names:
                    known = ", ".join(sorted({*installed.names, *self._backends}))
                    raise InvalidRequest(f"unknown backend {name!r}; there are: {known}")
                try:
                    self._backends[name] = installed[name].load()()
                except ImportError as error:
                    raise BackendError(
                        f"backend {name!r} cannot load: {describe(error)}"
                    ) from error
            return self._backends[name]
