"""The changes that would have saved most, worked out from a store's history."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import orjson

from continuum.calls import Reason, ReuseStepRecord, Tier, load_steps
from continuum.errors import InvalidRequest
from continuum.prices import Usage
from continuum.reporting.analysis import analyze
from continuum.reporting.billing import rules_for
from continuum.reporting.logs import Logged
from continuum.reporting.logs.reader import Reading
from continuum.reporting.logs.store import read_step
from continuum.reporting.repricing import PricedHistory
from continuum.reporting.scratch import DiskDict
from continuum.reporting.stats import GROUPINGS
from continuum.store.rows import records
from continuum.store.rows.pieces import PieceReader
from continuum.store.schema import steps
from continuum.store.store import Store
from continuum.wire.api import MALFORMED

MAX_PLACES, MAX_PROMPTS = 5, 200
"""Prompts are compared for the places that spent most on them, and there only the newest."""
MIN_SHARE = 0.02
"""Of what some prompts cost. A smaller saving is within the error of an estimate."""

_USE_CACHE = "open the session with prompt_cache=True, or give --prompt-cache"
_MISSES = {
    Reason.SAMPLED: (
        "sampled calls that repeat an earlier one",
        "open the session with sampled='replay', so that a rerun gets the same samples, or with "
        "sampled='same' if identical calls may share a reply",
    ),
    Reason.POLICY: (
        "repeated calls that were kept from the memo",
        "leave their cache option at 'use', or give a ttl to those that link to media",
    ),
    Reason.EXPIRED: ("replies that had expired", "raise their ttl"),
    Reason.EVICTED: ("replies that had been evicted", "raise the store's budget with disk="),
}


class Change(NamedTuple):
    dollars: float
    cause: str
    place: str
    """A call site, or else the steps' name."""
    num_calls: int
    remedy: str
    example: str = ""
    is_estimate: bool = False


class _Prompt(NamedTuple):
    step_id: str
    cost: float
    uncached_cost: float
    was_read: bool


def best_changes(history: PricedHistory, count: int) -> list[Change]:
    """A call that could have been served whole is not counted again for its prefix."""
    dollars, calls = defaultdict[tuple[Reason, str], float](float), Counter[tuple[Reason, str]]()
    prompts = defaultdict[tuple[str, str], deque[_Prompt]](lambda: deque(maxlen=MAX_PROMPTS))
    first_with_key = DiskDict()
    for step in history:
        if not step.cost:
            continue
        place = step.call_site or GROUPINGS["name"](step) or ""
        reason = next((x.reason for x in step.lookups if x.tier is Tier.MEMO), Reason.FIRST_SEEN)
        is_repeat = first_with_key.setdefault(step.key, step.id) != step.id
        if reason in _MISSES and (is_repeat or reason in (Reason.EXPIRED, Reason.EVICTED)):
            dollars[reason, place] += step.cost
            calls[reason, place] += 1
        elif prompt := _prompt(history, step):
            prompts[place, step.model].append(prompt)
    changes = [
        Change(saved, _MISSES[reason][0], place, calls[reason, place], _MISSES[reason][1])
        for (reason, place), saved in dollars.items()
    ]
    for group in heapq.nlargest(MAX_PLACES, prompts, lambda g: sum(p.cost for p in prompts[g])):
        changes += _for_prefixes(history, *group, prompts[group])
    return heapq.nlargest(count, changes, attrgetter("dollars"))


def _prompt(history: PricedHistory, step: ReuseStepRecord) -> _Prompt | None:
    price, usage = history.prices.find(step.model, step.started_at), step.usage
    if not (price and usage and step.cost and price.cached is not None and price.cost(usage)):
        return None
    scale = step.cost / price.cost(usage)  # its session may have had prices of its own
    cost, uncached = price.cost(usage._replace(output=0)), price.cost(Usage(usage.prompt_tokens))
    return _Prompt(step.id, scale * cost, scale * uncached, usage.cache_read > 0)


def _for_prefixes(
    history: PricedHistory, place: str, model: str, prompts: Collection[_Prompt]
) -> Iterator[Change]:
    read = set[str]()
    requests = _requests(history.store, [prompt.step_id for prompt in prompts], read)
    if len(prompts) < 2 or (first := next(requests, None)) is None:
        return
    found = analyze(chain([first], requests), prices=history.prices)
    if not found.uncached_input_cost or found.input_cost is None:
        return
    prompts = [prompt for prompt in prompts if prompt.step_id in read]
    cost = sum(prompt.cost for prompt in prompts)
    # The analysis estimates tokens, so only its proportions are taken.
    scale = sum(prompt.uncached_cost for prompt in prompts) / found.uncached_input_cost
    is_hosted = rules_for(model) is not None
    if is_hosted and (saved := cost - scale * found.input_cost) > MIN_SHARE * cost:
        cause = "long shared prefixes that the provider did not cache"
        yield Change(saved, cause, place, len(prompts), _USE_CACHE, is_estimate=True)
    never_read = is_hosted and not any(prompt.was_read for prompt in prompts)
    also = f"; if the provider then caches nothing, {_USE_CACHE}" if never_read else ""
    for breaker in found.breakers:
        if (saved := scale * (breaker.cost_saved_if_mended or 0)) > MIN_SHARE * cost:
            remedy = breaker.advice + also
            example = breaker.example.partition(": ")[2]
            yield Change(saved, breaker.description, place, breaker.requests, remedy, example, True)


def _requests(store: Store, step_ids: list[str], read: set[str]) -> Iterator[Logged]:
    """Adds to `read` the steps whose request the store still has."""
    pieces, reading = PieceReader(store.intact), Reading()
    for row in store.scan(steps, steps.c.step_id.in_(step_ids)):
        [step] = load_steps(records.inflate(row["records"]))
        with suppress(InvalidRequest, *MALFORMED):
            for logged in read_step(step, orjson.loads(pieces.read(row["request"])), None, reading):
                read.add(step.id)
                yield logged._replace(model=step.model)
