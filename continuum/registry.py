"""Finds the backend of a model string."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from continuum.calls import Request
from continuum.errors import BackendError, InvalidRequest, describe
from continuum.protocols import Backend, Context, EngineBackend, Events, Facts, Probe

if TYPE_CHECKING:
    from collections.abc import Callable
    from concurrent.futures import Future
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "continuum.backends"
_OLLAMA = "ollama"


class _OllamaNames(Backend):
    """`ollama:NAME` on a backend of local models, so that it has the settings of `hf:` models."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        return self._backend.identify(f"{_OLLAMA}:{model}", facts, offline)

    def submit(self, request: Request, context: Context) -> Events:
        return self._backend.submit(_named(request), context)

    def probe(self, model: str, prompt: Request | bytes, context: Context) -> Probe | None:
        return self._backend.probe(f"{_OLLAMA}:{model}", prompt, context)

    def foresee(self, model: str, context: Context) -> None:
        self._backend.foresee(f"{_OLLAMA}:{model}", context)


class _OllamaEngine(_OllamaNames, EngineBackend):
    _backend: EngineBackend

    def count_tokens(self, request: Request, context: Context) -> int:
        return self._backend.count_tokens(_named(request), context)

    def has_start(self, request: Request, context: Context) -> bool:
        return self._backend.has_start(_named(request), context)

    def prefetch(
        self,
        request: Request,
        context: Context,
        on_computed: Callable[[int], object],
        min_tokens: int,
    ) -> Future[int]:
        return self._backend.prefetch(_named(request), context, on_computed, min_tokens)


def _named(request: Request) -> Request:
    return replace(request, model=f"{_OLLAMA}:{request.model}")


class BackendRegistry:
    """Backends by name. Installed ones are found through entry points when first named."""

    def __init__(self) -> None:
        self._backends: dict[str, Backend] = {}
        self._for_ollama: Backend | None = None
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
        adapter = _OllamaEngine if isinstance(backend, EngineBackend) else _OllamaNames
        adapted = adapter(backend) if getattr(backend, "reads_ollama", False) is True else None
        if name == "hf":
            self._for_ollama = adapted
        self._backends[name] = adapted if adapted and name == _OLLAMA else backend

    def resolve(self, model: str) -> tuple[Backend, str]:
        """Splits "backend:name" into the backend and the name."""
        prefix, _, name = model.partition(":")
        if not prefix or not name:
            raise InvalidRequest(
                f"model must be 'backend:name', such as 'hf:HuggingFaceTB/SmolLM2-135M-Instruct', "
                f"not {model!r}"
            )
        backend = self._backends.get(prefix)
        if backend is None and prefix == _OLLAMA and prefix not in self._installed.names:
            self.resolve(f"hf:{name}")
            backend = self.find(model)
        return self._discover(prefix) if backend is None else backend, name

    def find(self, model: str) -> Backend | None:
        """The model's backend, if it is already here."""
        prefix = model.partition(":")[0]
        return self._backends.get(prefix, self._for_ollama if prefix == _OLLAMA else None)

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
                    known = ", ".join(sorted({*installed.names, *self._backends, _OLLAMA} - {name}))
                    raise InvalidRequest(f"unknown backend {name!r}; there are: {known}")
                try:
                    self.register(name, installed[name].load()())
                except ImportError as error:
                    raise BackendError(
                        f"backend {name!r} cannot load: {describe(error)}"
                    ) from error
            return self._backends[name]
