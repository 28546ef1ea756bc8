"""Pretrained models: loaded at first use, without a word, and once for the whole process."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from continuum.concurrency import ForkSafe
from continuum.errors import BackendError, describe
from continuum.extras import require

RETRY_SECONDS = 60.0
"""A model that would not load is not tried again sooner, since a try may wait for the network."""

Loader = Callable[[Callable[..., Any]], Any]
"""Given the model's constructor, with its name and device filled in, returns the model."""


class SharedModel(ForkSafe):
    def __init__(self, kind: str, name: str, device: str | None, loader: Loader) -> None:
        """`kind` is the name of a class in sentence-transformers."""
        require(f"the model {name!r}", "semantic", "sentence_transformers")
        super().__init__(lock_rank=2)
        self._kind, self._name, self._device, self._loader = kind, name, device, loader
        self._model: Any = None
        self._failure, self._retry_at = "", 0.0

    @contextmanager
    def using(self) -> Iterator[Any]:
        """One thread at a time, because a fast tokenizer changes its settings as it runs."""
        with self.lock:
            if self._model is None and time.monotonic() >= self._retry_at:
                try:
                    self._model = self._load()
                except Exception as error:
                    self._failure = describe(error)
                    self._retry_at = time.monotonic() + RETRY_SECONDS
            if self._model is None:
                raise BackendError(f"cannot load {self._name!r}: {self._failure}")
            yield self._model

    def _load(self) -> Any:
        with _loading.lock, _quiet():
            import sentence_transformers

            load = partial(getattr(sentence_transformers, self._kind), self._name)
            try:
                return self._loader(partial(load, device=self._device, local_files_only=True))
            except Exception:  # a partial download fails in many ways
                return self._loader(partial(load, device=self._device))


# Transformers patches torch globally while it builds a model, and `_quiet` is global too.
_loading = ForkSafe(lock_rank=3)
_cached_model = cache(SharedModel)
_finding = ForkSafe(lock_rank=3)


def shared_model(
    kind: str, name: str, device: str | None, loader: Loader = lambda load: load()
) -> SharedModel:
    with _finding.lock:
        return _cached_model(kind, name, device, loader)


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
