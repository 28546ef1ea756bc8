"""Finds what cuts shared prefixes short, by mending it in a copy of the log and counting again."""

from __future__ import annotations

import json
import math
import re
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.metrics.differences import first_difference
from continuum.reporting.billing import Charge, Meter
from continuum.reporting.logs import Logged
from continuum.reporting.scratch import DiskDict, Recent
from continuum.reporting.spool import Spool

MIN_TOKENS = 16
"""A smaller saving is not worth reporting."""
_NUM_REMEMBERED = 256

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_MOMENT = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?",
        r"\d\d?[-/.]\d\d?[-/.]\d{4}",
        r"T?\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b)?(?:Z|[-+]\d\d:?\d\d)?",
        rf"\b{_MONTH} \d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?|\d\d? {_MONTH}(?: \d{{4}})?",
        r"\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b",
        r"\b1\d{9}(?:\d{3}|\.\d+)?\b",
    ]
)
_TIMESTAMP = re.compile(rf"(?:{_MOMENT})(?:[, ]{{0,2}}(?:at )?(?:{_MOMENT}))*")
_IDENTIFIER = re.compile(
    r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b|(?<![0-9A-Za-z])(?=[a-f]*\d)[0-9a-f]{8,}\b"
)

Mend = Callable[[Logged], Logged]
Tokenise = Callable[[Logged], "array[int]"]


@dataclass(frozen=True)
class Breaker:
    kind: str
    description: str
    advice: str
    tokens_saved_if_mended: int
    requests: int
    """How many would reuse more."""
    example: str
    cost_saved_if_mended: float | None = None
    """In US dollars, under the provider's rules. None if none of its requests has a price."""


class Costs:
    """Of each request in turn: the tokens computed, and the dollars, or NaN."""

    def __init__(self) -> None:
        self.tokens, self.dollars = array("q"), array("d")

    def add(self, charge: Charge) -> None:
        self.tokens.append(charge.computed_tokens)
        self.dollars.append(math.nan if charge.cost is None else charge.cost)

    def total_dollars(self) -> float:
        return math.fsum(cost for cost in self.dollars if not math.isnan(cost))


def _with_texts(request: Logged, change: Callable[[Any, int, str], str]) -> Logged:
    messages = [
        {**message, "content": change(message["role"], index, message["content"])}
        if isinstance(message.get("content"), str)
        else message
        for index, message in enumerate(request.messages)
    ]
    return request._replace(messages=messages)


def _freeze(pattern: re.Pattern[str]) -> Mend:
    """Where a text has been seen before but for what the pattern matches, that text is used."""
    first_seen, recent = DiskDict(), Recent[tuple[int, str], str]()

    def freeze(key: tuple[int, str]) -> tuple[str, int]:
        # Keyed by the text before each match, since what follows may differ for good reasons.
        (context, text), pieces, at = key, [], 0
        for found in pattern.finditer(text):
            context = hash((context, text[at : found.start()]))
            pieces += [text[at : found.start()], first_seen.setdefault(context, found[0])]
            at = found.end()
        return "".join([*pieces, text[at:]]), 2 * len(text)

    def change(role: str, index: int, text: str) -> str:
        is_early = role in ("system", "developer") or index == 0
        return recent.get((index, text), freeze) if is_early else text

    def mend(request: Logged) -> Logged:
        recent.end_request()
        return _with_texts(request, change)

    return mend


def _steady_system_lines() -> Mend:
    """A system prompt that differs from a recent one in a few of its lines becomes that one."""
    recent: OrderedDict[tuple[int, int], list[str]] = OrderedDict()

    def change(role: str, index: int, text: str) -> str:
        if role not in ("system", "developer"):
            return text
        lines = text.split("\n")
        landmark = (len(lines), hash(max(lines, key=len)[-64:]))
        known = recent.setdefault(landmark, lines)
        if len(recent) > _NUM_REMEMBERED:
            recent.popitem(last=False)
        if known == lines:
            return text
        words, other = Counter(text.split()), Counter("\n".join(known).split())
        return "\n".join(known) if (words - other).total() <= words.total() // 10 else text

    return lambda request: _with_texts(request, change)


def _steady_tools() -> Mend:
    first_seen = DiskDict()

    def mend(request: Logged) -> Logged:
        if not (tools := request.options.get("tools")):
            return request
        same = digest(*sorted(orjson.dumps(tool, option=orjson.OPT_SORT_KEYS) for tool in tools))
        steady = first_seen.setdefault(same, tools)
        return request._replace(options={**request.options, "tools": steady})

    return mend


def kept_history(spool: Spool) -> Mend:
    """A request that goes on from an earlier one's last turn, with another past, gets that past."""
    pasts = DiskDict()

    def mark(messages: list[Any], end: int) -> int:
        return hash(json.dumps(messages[max(0, end - 2) : end], sort_keys=True))

    def mend(request: Logged) -> Logged:
        messages = request.messages
        for end in range(len(messages) - 1, 1, -1):
            if messages[end]["role"] == "assistant" and (keys := pasts.get(mark(messages, end))):
                past = spool.unpack(keys)
                start = next(
                    i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")
                )
                turns = [m for m in past if m["role"] not in ("system", "developer")]
                messages = [*messages[:start], *turns, *messages[end:]]
                break
        if sum(message["role"] == "assistant" for message in messages[-2:]):
            pasts[mark(messages, len(messages))] = spool.pack(messages)
        return request._replace(messages=messages)

    return mend


class Suspect(NamedTuple):
    kind: str
    description: str
    advice: str
    make_mend: Callable[[Spool], Mend]


_MOVE_IT = "move it to the end of the last message, or leave it out"
_SUSPECTS = (
    Suspect(
        "timestamp",
        "a changing date or time early in the prompt",
        _MOVE_IT,
        lambda _: _freeze(_TIMESTAMP),
    ),
    Suspect(
        "identifier", "a changing id early in the prompt", _MOVE_IT, lambda _: _freeze(_IDENTIFIER)
    ),
    Suspect(
        "reordered_tools",
        "the same tools, reordered",
        "sort the tools, and keep their keys in one order",
        lambda _: _steady_tools(),
    ),
    Suspect(
        "rewritten_history",
        "earlier turns rewritten or dropped",
        "only append to the history, and compact it rarely",
        kept_history,
    ),
    Suspect(
        "system_prompt",
        "a system prompt that changes in a few words",
        _MOVE_IT,
        lambda _: _steady_system_lines(),
    ),
)


def find_breakers(
    spool: Spool, costs: Costs, tokenise: Tokenise, make_meter: Callable[[], Meter]
) -> list[Breaker]:
    """A saving is counted with the suspects before it mended too. The spool is left mended."""
    breakers: list[Breaker] = []
    for suspect in _SUSPECTS:
        breaker, costs = try_mend(suspect, spool, costs, tokenise, make_meter)
        breakers += filter(None, [breaker])
        spool.end_changes(keep=breaker is not None)
    return sorted(
        breakers, key=lambda b: (-(b.cost_saved_if_mended or 0), -b.tokens_saved_if_mended)
    )


def try_mend(
    suspect: Suspect,
    spool: Spool,
    costs: Costs,
    tokenise: Tokenise,
    make_meter: Callable[[], Meter],
) -> tuple[Breaker | None, Costs]:
    """If it saves enough, with the new costs. The caller keeps or drops the spool's changes."""
    mend, changed = suspect.make_mend(spool), array("q")
    for number, request in spool:
        changed.append(number if _differ(request, mended := mend(request)) else 0)
        if changed[-1]:
            spool.change(number, mended)
    new_costs = _recount(spool, tokenise, make_meter()) if any(changed) else None
    if new_costs and (breaker := _judge(suspect, spool, changed, costs, new_costs)):
        return breaker, new_costs
    return None, costs


def _differ(request: Logged, other: Logged) -> bool:
    """The order of a tool's keys counts."""
    tools, others = (orjson.dumps(each.options.get("tools")) for each in (request, other))
    return request.messages != other.messages or tools != others


def _recount(spool: Spool, tokenise: Tokenise, meter: Meter) -> Costs | None:
    costs = Costs()
    try:
        for _, request in spool.with_changes():
            costs.add(meter.charge(request, tokenise(request)))
    except InvalidRequest:
        return None  # the template refuses the mended conversation
    return costs


def _judge(
    suspect: Suspect, spool: Spool, changed: array[int], old: Costs, new: Costs
) -> Breaker | None:
    """`changed` has the number of each request in turn, or 0 if it is as it was."""
    num_gained, most, worst, is_priced = 0, 0, 0, False
    for at, number in enumerate(changed):
        if number and (gain := old.tokens[at] - new.tokens[at]) >= MIN_TOKENS:
            num_gained += 1
            is_priced |= not math.isnan(old.dollars[at])
            if gain > most:
                most, worst = gain, number
    if not num_gained or (saved := sum(old.tokens) - sum(new.tokens)) < MIN_TOKENS:
        return None
    theirs, ours = (
        {"messages": each.messages, "options": each.options}
        for each in spool.before_and_after(worst)
    )
    example = f"request {worst}: {first_difference(theirs, ours)}"
    dollars = round(old.total_dollars() - new.total_dollars(), 12) if is_priced else None
    return Breaker(*suspect[:3], saved, num_gained, example, dollars)
