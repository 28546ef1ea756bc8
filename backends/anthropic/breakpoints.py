"""Marks the prefixes of a Messages request that will come again.

Anthropic caches a prompt (tools, then system, then messages) up to a marked block, and charges
extra for the writing. So a mark needs a reason: the graph will send the same prefix, a recent
request did, or the request is a conversation that is going on.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import orjson

from continuum.backends.warming import WARM_SECONDS
from continuum.concurrency import ForkSafe
from continuum.keys import common_prefix_len, digest
from continuum.protocols import UNKNOWN
from continuum.wire.api import Json
from continuum.wire.messages import THINKING
from continuum.wire.parts import parts_of

MAX_BREAKPOINTS = 4
MIN_PREFIX_CHARS = 2048
"""Under every model's least cacheable length. A mark that is too early is ignored at no cost."""
MIN_GAIN_CHARS = 512
MAX_RECENT, MAX_RECENT_CHARS = 128, 16 * 2**20


class _Span(NamedTuple):
    """Where a block's text, or its JSON, lies in the flattened prompt."""

    start: int
    end: int
    block: Json
    holder: list[Json]


class _Sent(NamedTuple):
    owner: tuple[str, str]
    at: float
    text: str
    cuts: tuple[int, ...]
    marks: tuple[int, ...]


def _flatten(body: Json) -> tuple[str, list[_Span]]:
    holders = [("tools", body.get("tools", [])), ("system", body.get("system", []))]
    holders += [(turn["role"], turn["content"]) for turn in body["messages"]]
    pieces, spans, size = [], [], 0
    for number, (role, holder) in enumerate(holders):
        if number == 2:  # changing these drops the cached messages, but not what is before them
            settings = [body.get(name) for name in ("tool_choice", "thinking", "output_config")]
            pieces.append(orjson.dumps(settings).decode())
            size += len(pieces[-1])
        for block in holder:
            is_text = block.keys() == {"type", "text"}
            head, text = f"\0{role}\0", block["text"] if is_text else orjson.dumps(block).decode()
            pieces += [head, text, "\0"]
            spans.append(_Span(size + len(head), size + len(head) + len(text) + 1, block, holder))
            size = spans[-1].end
    return "".join(pieces), spans


class Breakpoints(ForkSafe):
    def __init__(self, splits_text: bool, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._splits_text, self._clock = splits_text, clock
        self._recent: deque[_Sent] = deque(maxlen=MAX_RECENT)

    def place(self, body: Json, coming: Sequence[Json], namespace: str) -> list[bytes]:
        """Marks `body`, and returns a digest of each marked prefix. The caller's own marks rule."""
        given = parts_of([body, *body.get("tools", ()), *body.get("system", ()), *body["messages"]])
        if any("cache_control" in part for part in given):
            return []
        text, spans = _flatten(body)
        if len(text) < MIN_PREFIX_CHARS:
            return []
        foreseen = [_flatten(other)[0] for other in coming]
        if foreseen[:1] == [text]:
            del foreseen[0]  # a node's own template; with no slot in it, the memo serves a rerun
        shared = [common_prefix_len(text, other.partition(UNKNOWN)[0]) for other in foreseen]
        owner, now = (namespace, body["model"]), self._clock()
        with self.lock:
            recent = [s for s in self._recent if s.owner == owner and now - s.at < WARM_SECONDS]
            seen = [(common_prefix_len(text, sent.text), sent) for sent in recent]
            # To read the deepest prefix that is cached, its blocks must be cut as they were then.
            cached = {(mark, s.cuts) for size, s in seen for mark in s.marks if mark <= size}
            fitting = (one for one in sorted(cached, reverse=True) if _may_mark(spans, one[0]))
            read, cuts = next(fitting, (0, ()))
            shared += [size for size, _ in seen]
            if "tools" in body or len(body["messages"]) > 1:
                shared.append(len(text))
            marks = self._choose(text, spans, shared, read)
            ends = {span.end for span in spans}
            cuts = tuple(sorted({*(cut for cut in cuts if cut <= read), *marks} - ends))
            self._recent.append(_Sent(owner, now, text, cuts, marks))
            while sum(len(sent.text) for sent in self._recent) > MAX_RECENT_CHARS:
                self._recent.popleft()
        _apply(spans, cuts, marks)
        return [digest(*owner, text[:mark]) for mark in marks]

    def _choose(
        self, text: str, spans: list[_Span], shared: list[int], read: int
    ) -> tuple[int, ...]:
        wanted = {self._boundary(text, spans, size, read) for size in set(shared)}
        marks = [read] if read else []
        for place in sorted(wanted, reverse=True):
            gains = (text[min(place, mark) : max(place, mark)].strip() for mark in marks)
            is_apart = place == len(text) or all(len(gain) >= MIN_GAIN_CHARS for gain in gains)
            if place >= MIN_PREFIX_CHARS and is_apart and place not in marks:
                marks.append(place)
        return tuple(marks[:MAX_BREAKPOINTS])

    def _boundary(self, text: str, spans: list[_Span], size: int, read: int) -> int:
        """The last place within `size` characters where a mark may stand."""
        for start, end, block, _ in reversed(spans):
            if end <= size and block.get("type") not in THINKING:
                return end
            if self._splits_text and start < size < end and block.keys() == {"type", "text"}:
                last_word = start + len(block["text"].rstrip())
                cut = text.rfind("\n", start, min(size, last_word)) + 1
                if cut > read and text[max(start, read) : cut].strip():
                    return cut
        return 0


def _may_mark(spans: list[_Span], place: int) -> bool:
    """Anthropic refuses a block of nothing but white space, so a cut must not leave one."""
    start, end, block, _ = next(span for span in spans if place <= span.end)
    return place == end or bool(block.get("text", "")[place - start :].strip())


def _apply(spans: list[_Span], cuts: Sequence[int], marks: Sequence[int]) -> None:
    for span in spans:
        span.holder.clear()
    for start, end, block, holder in spans:
        inner = [cut for cut in cuts if start < cut < end]
        for begin, stop in zip([start, *inner], [*inner, end], strict=True):
            piece = (
                {**block, "text": block["text"][begin - start : stop - start]} if inner else block
            )
            holder.append(
                piece | {"cache_control": {"type": "ephemeral"}} if stop in marks else piece
            )
