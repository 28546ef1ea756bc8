"""Finds what cuts shared prefixes short, by mending it in a copy of the log and counting again."""

from __future__ import annotations

import json
import re
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from continuum.errors import InvalidRequest
from continuum.metrics.differences import first_difference
from continuum.reporting.prefixes import LoggedRequest, PrefixTree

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

Mend = Callable[[LoggedRequest], LoggedRequest]


@dataclass(frozen=True)
class Breaker:
    kind: str
    description: str
    advice: str
    tokens_saved_if_mended: int
    requests: int
    """How many would reuse more."""
    example: str


def _with_texts(request: LoggedRequest, change: Callable[[Any, int, str], str]) -> LoggedRequest:
    messages = [
        {**message, "content": change(message["role"], index, message["content"])}
        if isinstance(message.get("content"), str)
        else message
        for index, message in enumerate(request[0])
    ]
    return messages, request[1]


def _freeze(pattern: re.Pattern[str]) -> Mend:
    """Where a text has been seen before but for what the pattern matches, that text is used."""
    first_seen: dict[tuple[int, int], str] = {}

    def mend(request: LoggedRequest) -> LoggedRequest:
        def change(role: str, index: int, text: str) -> str:
            if role not in ("system", "developer") and index != 0:
                return text
            # Keyed by the text before each match, since what follows may differ for good reasons.
            pieces, context, at = [], 0, 0
            for found in pattern.finditer(text):
                context = hash((context, text[at : found.start()]))
                pieces += [
                    text[at : found.start()],
                    first_seen.setdefault((index, context), found[0]),
                ]
                at = found.end()
            return "".join([*pieces, text[at:]])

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
        words, other = Counter(text.split()), Counter("\n".join(known).split())
        return "\n".join(known) if (words - other).total() <= words.total() // 10 else text

    return lambda request: _with_texts(request, change)


def _steady_tools() -> Mend:
    first_seen: dict[tuple[str, ...], Any] = {}

    def mend(request: LoggedRequest) -> LoggedRequest:
        if not (tools := request[1].get("tools")):
            return request
        same = tuple(sorted(json.dumps(tool, sort_keys=True) for tool in tools))
        return request[0], {**request[1], "tools": first_seen.setdefault(same, tools)}

    return mend


def _kept_history() -> Mend:
    """A request that goes on from an earlier one's last turn, with another past, gets that past."""
    pasts: dict[int, list[Any]] = {}

    def mark(messages: list[Any], end: int) -> int:
        return hash(json.dumps(messages[max(0, end - 2) : end], sort_keys=True))

    def mend(request: LoggedRequest) -> LoggedRequest:
        messages = request[0]
        for end in range(len(messages) - 1, 1, -1):
            past = pasts.get(mark(messages, end))
            if past and messages[end]["role"] == "assistant":
                start = next(
                    i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")
                )
                turns = [m for m in past if m["role"] not in ("system", "developer")]
                messages = [*messages[:start], *turns, *messages[end:]]
                break
        if sum(message["role"] == "assistant" for message in messages[-2:]):
            pasts[mark(messages, len(messages))] = messages
        return messages, request[1]

    return mend


class _Suspect(NamedTuple):
    kind: str
    description: str
    advice: str
    make_mend: Callable[[], Mend]


_MOVE_IT = "move it to the end of the last message, or leave it out"
_SUSPECTS = (
    _Suspect(
        "timestamp",
        "a changing date or time early in the prompt",
        _MOVE_IT,
        lambda: _freeze(_TIMESTAMP),
    ),
    _Suspect(
        "identifier", "a changing id early in the prompt", _MOVE_IT, lambda: _freeze(_IDENTIFIER)
    ),
    _Suspect(
        "reordered_tools",
        "the same tools, reordered",
        "sort the tools, and keep their keys in one order",
        _steady_tools,
    ),
    _Suspect(
        "rewritten_history",
        "earlier turns rewritten or dropped",
        "only append to the history, and compact it rarely",
        _kept_history,
    ),
    _Suspect(
        "system_prompt",
        "a system prompt that changes in a few words",
        _MOVE_IT,
        _steady_system_lines,
    ),
)


def find_breakers(
    log: Sequence[LoggedRequest],
    sequences: Sequence[array[int]],
    tokenise: Callable[[LoggedRequest], array[int]],
) -> list[Breaker]:
    """A saving is in tokens no longer computed, with the suspects before it mended too."""
    log, sequences, breakers = list(log), list(sequences), []
    costs = list(_costs(sequences))
    for suspect in _SUSPECTS:
        mended = list(map(suspect.make_mend(), log))
        changed = [
            n for n, request in enumerate(mended) if json.dumps(request) != json.dumps(log[n])
        ]
        trial = list(sequences)
        try:
            for n in changed:
                trial[n] = tokenise(mended[n])
        except InvalidRequest:
            continue  # the template refuses the mended conversation
        new_costs = list(_costs(trial)) if changed else costs
        gains = {n: gain for n in changed if (gain := costs[n] - new_costs[n]) >= MIN_TOKENS}
        if gains and (saved := sum(costs) - sum(new_costs)) >= MIN_TOKENS:
            worst = max(gains, key=gains.__getitem__)
            theirs, ours = (
                {"messages": messages, "options": options}
                for messages, options in (log[worst], mended[worst])
            )
            example = f"request {worst + 1}: {first_difference(theirs, ours)}"
            breakers.append(Breaker(*suspect[:3], saved, len(gains), example))
            log, sequences, costs = mended, trial, new_costs
    return sorted(breakers, key=lambda breaker: -breaker.tokens_saved_if_mended)


def _costs(sequences: Sequence[array[int]]) -> Iterator[int]:
    tree = PrefixTree()
    return (len(tokens) - tree.add(tokens) for tokens in sequences)
