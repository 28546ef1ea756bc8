"""Keeps in memory, and fetches from disk, the state that a graph's pending nodes will need."""

from __future__ import annotations

from dataclasses import dataclass, field

from continuum.backends.local.chat.prompts import Prompts
from continuum.context import ContextCacheCoordinator
from continuum.context.pages import Entry
from continuum.protocols import Context
from continuum.tiers.layers import CONTINUED, prefetch

MAX_PREFIXES = 16


@dataclass
class _Run:
    context: Context
    wanted: list[Entry] = field(default_factory=list)
    fetched: set[int] = field(default_factory=set)


class Prefetcher:
    def __init__(self, cache: ContextCacheCoordinator, prompts: Prompts) -> None:
        self._cache, self._prompts = cache, prompts
        self._runs: dict[object, _Run] = {}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def watch(self, context: Context) -> None:
        self._runs.setdefault(context.forecast, _Run(context))

    def refresh(self) -> None:
        """To be called when a forecast has changed, or new state has been published."""
        for key, run in list(self._runs.items()):
            namespace, layers = run.context.namespace, run.context.layers
            prefixes = self._prompts.known_prefixes(run.context.forecast()[:MAX_PREFIXES])
            before, run.wanted = run.wanted, []
            for tokens in filter(None, prefixes):
                if layers and (mark := hash(tuple(tokens))) not in run.fetched:
                    run.fetched.add(mark)
                    self._fetch(run.context, tokens)
                if entry := self._cache.want(namespace, [*tokens, *CONTINUED]):
                    run.wanted.append(entry)
            for entry in before:
                self._cache.unwant(entry)
            if not prefixes:
                del self._runs[key]

    def _fetch(self, context: Context, tokens: list[int]) -> None:
        """Not where memory is so tight that it would push out what runs first."""
        assert context.layers
        cache, prompt = self._cache, [*tokens, *CONTINUED]
        if cache.has_ample_room(4 * len(prompt), num_checkpoints=4):
            _, stored = context.layers.probe(cache.spec, context.namespace, prompt)
            if stored > cache.probe(context.namespace, prompt)[1]:
                prefetch(context.layers, cache, context.namespace, tokens[:stored])

    def clear(self) -> None:
        while self._runs:
            for entry in self._runs.popitem()[1].wanted:
                self._cache.unwant(entry)
