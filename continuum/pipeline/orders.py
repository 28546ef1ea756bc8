"""Chooses the order of unordered texts: the longest cached run first, then the others."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from continuum.concurrency import ForkSafe
from continuum.keys import digest
from continuum.pipeline.documents import Documents, Order
from continuum.prompt_cache.warming import WARM_SECONDS

MAX_RUNS, MAX_SETS = 32_768, 8192
MAX_PROBES = 256
"""For one part. Each tokenises a prompt, so that more could cost what they save."""

IsCached = Callable[[list[Order]], bool]
"""Whether a model has the state of a request up to the last text of these orders."""


@dataclass(slots=True, eq=False)
class Arrangement:
    at: float
    orders: list[Order] = field(default_factory=list)
    is_running: bool = False
    """What a running call is about to compute is as good as cached."""


class _Text(NamedTuple):
    key: bytes
    size: int


class SentOrders(ForkSafe):
    """Digests of what was sent. An `owner` stands for a model and a namespace."""

    def __init__(self) -> None:
        super().__init__(lock_rank=-3)
        self._runs: OrderedDict[bytes, Arrangement] = OrderedDict()
        """By the digest of a prompt up to a text: the last call that began so."""
        self._sets: OrderedDict[bytes, list[bytes]] = OrderedDict()
        """A history must read as it was sent, however long ago: each part's order."""

    def choose(
        self,
        owner: bytes,
        documents: Documents,
        now: float,
        is_cached: IsCached | None = None,
        coming: Sequence[Documents] = (),
    ) -> Arrangement:
        """With no `is_cached`, what was sent lately counts as cached. The choice is remembered."""
        chosen, key = Arrangement(now, is_running=True), owner
        with self.lock:
            for number, texts in enumerate(_texts_of(documents)):
                key = digest(key, documents.surroundings[number])
                if (order := self._earlier_order(key, texts)) is None:
                    is_held = partial(self._is_held, chosen, is_cached)
                    run = _longest_run(key, texts, is_held)
                    others = [
                        set(other.texts[number])
                        for other in coming
                        if other.surroundings[: number + 1] == documents.surroundings[: number + 1]
                        and [*map(sorted, other.texts[:number])]
                        == [*map(sorted, documents.texts[:number])]
                    ]
                    order = _completed(run, documents.texts[number], others)
                chosen.orders.append(order)
                key = self._remember(key, texts, order, chosen)
        return chosen

    def note(self, owner: bytes, documents: Documents, sent: Arrangement) -> None:
        """Of a stored reply's request, which may be another process's."""
        key = owner
        with self.lock:
            parts = zip(documents.surroundings, _texts_of(documents), sent.orders, strict=False)
            for before, texts, order in parts:
                key = self._remember(digest(key, before), texts, order, sent)

    def foresee(self, owner: bytes, documents: Documents, now: float) -> list[Order]:
        """The likely orders of a call to come. Nothing is remembered."""
        likely, key = Arrangement(now), owner
        with self.lock:
            for before, texts in zip(documents.surroundings, _texts_of(documents), strict=True):
                key = digest(key, before)
                run = self._earlier_order(key, texts) or _longest_run(
                    key, texts, partial(self._is_held, likely, None)
                )
                likely.orders.append([*dict.fromkeys([*run, *range(len(texts))])])
                for place in likely.orders[-1]:
                    key = digest(key, texts[place].key)
        return likely.orders

    def _is_held(
        self, chosen: Arrangement, is_cached: IsCached | None, key: bytes, run: Order
    ) -> bool:
        sent = self._runs.get(key)
        if sent and sent.is_running:
            return True
        if is_cached:
            return is_cached([*chosen.orders, run])
        return sent is not None and chosen.at - sent.at < WARM_SECONDS

    def _earlier_order(self, key: bytes, texts: list[_Text]) -> Order | None:
        if (earlier := self._sets.get(_set_key(key, texts))) is None:
            return None
        places: dict[bytes, Order] = {}
        for place, text in enumerate(texts):
            places.setdefault(text.key, []).append(place)
        return [places[each].pop(0) for each in earlier]

    def _remember(self, key: bytes, texts: list[_Text], order: Order, sent: Arrangement) -> bytes:
        self._sets[set_key := _set_key(key, texts)] = [texts[place].key for place in order]
        self._sets.move_to_end(set_key)
        for place in order:
            key = digest(key, texts[place].key)
            earlier = self._runs.pop(key, sent)
            self._runs[key] = earlier if earlier.at > sent.at else sent
        for kept, limit in ((self._runs, MAX_RUNS), (self._sets, MAX_SETS)):
            while len(kept) > limit:
                kept.popitem(last=False)
        return key


def _texts_of(documents: Documents) -> list[list[_Text]]:
    return [[_Text(digest(text), len(text)) for text in texts] for texts in documents.texts]


def _set_key(key: bytes, texts: list[_Text]) -> bytes:
    return digest(key, *sorted(text.key for text in texts))


def _longest_run(root: bytes, texts: list[_Text], is_held: Callable[[bytes, Order], bool]) -> Order:
    """In characters. Of equals, the one that is nearest to the given order."""
    best, best_size, waiting = Order(), 0, [(root, Order(), 0)]
    while waiting and len(best) < len(texts):
        key, run, size = waiting.pop()
        if size > best_size:
            best, best_size = run, size
        unused = sorted(set(range(len(texts))) - set(run), reverse=True)
        for place in sorted({texts[place].key: place for place in unused}.values(), reverse=True):
            if is_held(longer := digest(key, texts[place].key), [*run, place]):
                waiting.append((longer, [*run, place], size + texts[place].size))
    return best


def _completed(run: Order, texts: Sequence[str], others: list[set[str]]) -> Order:
    """Next comes the text that calls to come can also put there; with none, the next as given.

    One call that can follow for several texts is worth more than several that can for one.
    """
    order, rest = list(run), [place for place in range(len(texts)) if place not in run]
    others = [other for other in others if all(texts[place] in other for place in run)]
    while rest and others:
        votes, wanted = Counter[str](), {texts[place] for place in rest}
        for other in others:
            shared = other & wanted
            votes.update(dict.fromkeys(shared, 2 ** len(shared)))
        order.append(place := max(rest, key=lambda at: votes[texts[at]] * len(texts[at])))
        rest.remove(place)
        others = [other for other in others if texts[place] in other]
    return order + rest
