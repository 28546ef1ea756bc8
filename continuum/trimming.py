"""Where to cut a history that has outgrown its limit: rarely, far, and the same on every run.

The history is replayed from its start. Each time that it passes the limit it is cut to half, so a
cut depends only on the messages up to that time, and stays as later ones are added.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from continuum.errors import InvalidRequest

Json = dict[str, Any]
Count = Callable[[list[int]], int]
"""The tokens of a prompt that has the messages at these places."""

_SYSTEM = ("system", "developer")
_RESULT_IDS = ("tool_call_id", "tool_use_id", "call_id")
_RESULT_FIELDS = ("toolResult", "functionResponse", "function_response")


class History:
    """The shape of a list of messages: OpenAI's, Anthropic's, Gemini's, or Responses items."""

    def __init__(self, messages: Sequence[Json]) -> None:
        self.size = len(messages)
        kinds = [_kind(message, index) for index, message in enumerate(messages)]
        self.num_system = next((n for n, kind in enumerate(kinds) if kind != "system"), self.size)
        self._questions = [index for index, kind in enumerate(kinds) if kind == "user"]
        is_asked = [kind in ("user", "result") for kind in kinds]
        self.ends = [
            index + 1
            for index in range(self.size - 1)
            if is_asked[index] and kinds[index + 1] == "reply"
        ] + [self.size]
        """Where a model was, or is now, asked for a reply."""
        joined = _between_calls_and_results(messages, kinds)
        self.turns, self.rounds = list[int](), list[int]()
        """Where a cut may fall: before a user's message, or within a turn after a tool's result."""
        for index in range(self.num_system + 1, self.size):
            if index in joined:
                continue
            if kinds[index] in ("user", "system") and kinds[index - 1] in ("reply", "result"):
                following = (kinds[at] for at in range(index, self.size) if kinds[at] != "system")
                self.turns += [index] * (next(following, None) == "user")
            elif kinds[index] == "user" and kinds[index - 1] == "user":
                self.turns.append(index)
            elif kinds[index] == "reply" and kinds[index - 1] == "result":
                self.rounds.append(index)
        self._rounds = set(self.rounds)

    def kept(self, start: int, end: int) -> list[int]:
        """After a cut within a turn, the user's message that began it stays."""
        num_before = bisect_left(self._questions, start) if start in self._rounds else 0
        question = self._questions[max(0, num_before - 1) : num_before]
        return [*range(self.num_system), *question, *range(start, end)]


def trimmed(history: History, count: Count, max_tokens: int) -> list[int]:
    """The places of the messages to keep."""
    start, ends, first = history.num_system, history.ends, 0
    while (first := _first_over(history, count, max_tokens, start, first)) < len(ends):
        start = _cut(history, count, max_tokens, start, ends[first])
        first += 1
    if (size := count(kept := history.kept(start, history.size))) > max_tokens:
        raise InvalidRequest(
            f"the system message, the tools and the last turn take {size} tokens even with "
            f"nothing else, and max_tokens is {max_tokens}"
        )
    return kept


def _first_over(history: History, count: Count, max_tokens: int, start: int, low: int) -> int:
    """Of the ends from `low` on. It looks at none far beyond, which would be costly to count."""
    ends, stride = history.ends, 1

    def is_over(end: int) -> bool:
        return count(history.kept(start, end)) > max_tokens

    while low < len(ends):
        high = min(low + stride, len(ends)) - 1
        if is_over(ends[high]):
            return bisect_left(ends, True, low, high, key=is_over)
        low, stride = high + 1, 2 * stride
    return len(ends)


def _cut(history: History, count: Count, max_tokens: int, start: int, end: int) -> int:
    """Between turns, unless the last turn alone is too long."""
    for places in (history.turns, history.rounds):
        if later := places[bisect_right(places, start) : bisect_left(places, end)]:
            # Half of the room that is left by what no cut can remove.
            system = count([*range(history.num_system)])
            half = (max_tokens + system) // 2
            fitting = bisect_left(later, True, key=lambda at: count(history.kept(at, end)) <= half)
            start = later[min(fitting, len(later) - 1)]
            if count(history.kept(start, end)) <= max_tokens:
                break
    return start


def _parts(message: Json) -> list[Json]:
    parts = message.get("content") or message.get("parts")
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _is_result(item: Json) -> bool:
    kind = str(item.get("type"))
    is_typed = kind == "tool_result" or kind.endswith(("_call_output", "_approval_response"))
    return is_typed or any(map(item.get, _RESULT_FIELDS))


def _kind(message: Json, index: int) -> str:
    role = message.get("role")
    if role in ("tool", "function") or any(map(_is_result, [message, *_parts(message)])):
        return "result"
    if role in ("user", *_SYSTEM):
        return "user" if role == "user" else "system"
    is_item = role is None and str(message.get("type")).endswith(
        ("reasoning", "_call", "_request", "_reference", "_tools", "compaction")
    )
    if role in ("assistant", "model") or is_item:
        return "reply"
    raise InvalidRequest(f"messages[{index}] needs a role such as 'user', and has {role!r:.80}")


def _ids(message: Json, names: Sequence[str]) -> Iterator[str]:
    calls = message.get("tool_calls")
    for item in (message, *_parts(message), *(calls if isinstance(calls, list) else ())):
        if isinstance(item, dict):
            yield from (item[name] for name in names if isinstance(item.get(name), str))


def _between_calls_and_results(messages: Sequence[Json], kinds: list[str]) -> set[int]:
    """A result need not follow its call at once."""
    made_at, joined = dict[str, int](), set[int]()
    for index, (message, kind) in enumerate(zip(messages, kinds, strict=True)):
        if kind == "reply":
            made_at |= dict.fromkeys(_ids(message, ("id", "call_id")), index)
        elif kind == "result":
            for each in _ids(message, _RESULT_IDS):
                joined.update(range(made_at.get(each, index) + 1, index + 1))
    return joined
