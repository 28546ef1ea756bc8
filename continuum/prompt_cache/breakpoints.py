"""Marks the prefixes of a request that will come again.

A provider caches a prompt up to a marked block, and charges extra for the writing. So a mark needs
a reason: the graph will send the same prefix, a recent request did, or the request goes on with a
conversation.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from continuum.concurrency import ForkSafe
from continuum.keys import common_prefix_len, digest
from continuum.prompt_cache.layouts import Layout, Section
from continuum.prompt_cache.warming import WARM_SECONDS
from continuum.protocols import UNKNOWN
from continuum.wire.api import Json
from continuum.wire.messages import THINKING

MIN_PREFIX_CHARS = 2048
"""Under every model's least cacheable length. A mark that is too early is ignored at no cost."""
MIN_GAIN_CHARS = 512
MAX_RECENT, MAX_RECENT_CHARS = 128, 16 * 2**20


class _Span(NamedTuple):
    """Where a block's text, or its JSON, lies in the flattened prompt."""

    start: int
    end: int
    block: Json
    section: Section
    is_text: bool
    may_mark: bool


@dataclass(frozen=True, slots=True, eq=False)
class Sent:
    owner: bytes
    at: float
    text: str
    cuts: tuple[int, ...]
    marks: tuple[int, ...]

    def cuts_within(self, size: int) -> tuple[int, ...]:
        return tuple(cut for cut in self.cuts if cut <= size)

    def prefixes(self) -> list[bytes]:
        """A digest of each marked one."""
        return [digest(self.owner, self.text[:m], str(self.cuts_within(m))) for m in self.marks]


_NOTHING = Sent(b"", 0, "", (), ())


def _flatten(layout: Layout, body: Json) -> tuple[str, list[_Span]]:
    pieces, spans, size = [], [], 0
    for section in layout.sections(body):
        if isinstance(section, str):
            pieces.append(section)
            size += len(section)
            continue
        given = section.holder.get(section.field) or ()
        for block in [{**layout.text_fields, "text": given}] if isinstance(given, str) else given:
            is_text, head = layout.is_text(block), f"\0{section.role}\0"
            text = block["text"] if is_text else orjson.dumps(block).decode()
            pieces += [head, text, "\0"]
            start, size = size + len(head), size + len(head) + len(text) + 1
            may_mark = layout.may_mark(section.role, block)
            spans.append(_Span(start, size, block, section, is_text, may_mark))
    return "".join(pieces), spans


class Breakpoints(ForkSafe):
    def __init__(self, splits_text: bool, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._splits_text, self._clock = splits_text, clock
        self._recent: deque[Sent] = deque(maxlen=MAX_RECENT)

    def place(
        self, layout: Layout, body: Json, owner: bytes, coming: Sequence[Json], goes_on: bool
    ) -> Sent:
        """Marks `body`. With `goes_on`, a later turn is expected although no earlier was seen."""
        text, spans = _flatten(layout, body)
        if len(text) < MIN_PREFIX_CHARS:
            return _NOTHING
        foreseen = [_flatten(layout, other)[0] for other in coming]
        if foreseen[:1] == [text]:
            del foreseen[0]  # a node's own template; with no slot in it, the memo serves a rerun
        shared = [common_prefix_len(text, other.partition(UNKNOWN)[0]) for other in foreseen]
        now = self._clock()
        with self.lock:
            known = [(common_prefix_len(text, s.text), s) for s in self._recent if s.owner == owner]
            seen = [(size, sent) for size, sent in known if now - sent.at < WARM_SECONDS]
            # A history keeps the blocks that it was sent in. Signed thinking may be bound to them.
            earlier = [sent for size, sent in reversed(known) if size == len(sent.text)]
            before = max(earlier, key=lambda sent: len(sent.text), default=_NOTHING)
            settled = max([len(before.text), *(span.end for span in spans if _is_signed(span))])
            # To read the deepest prefix that is cached, its blocks must be cut as they were then.
            cached = [
                (mark, sent.cuts_within(mark))
                for size, sent in seen
                for mark in sent.marks
                if mark <= size and sent.cuts_within(min(mark, settled)) == before.cuts_within(mark)
            ]
            fitting = (one for one in sorted(cached, reverse=True) if _may_cut(spans, one[0]))
            read, cuts = next(fitting, (0, ()))
            shared += [size for size, _ in seen]
            if UNKNOWN in text:  # a prefetch, which the next request will share up to there
                shared = [text.index(UNKNOWN)]
            elif goes_on or (earlier and now - before.at < WARM_SECONDS):
                shared.append(len(text))
            wanted = {self._boundary(text, spans, size, max(read, settled)) for size in set(shared)}
            marks = _choose(text, wanted, read)[: layout.max_marks]
            cuts = tuple(sorted({*before.cuts, *cuts, *marks} - {span.end for span in spans}))
            self._recent.append(sent := Sent(owner, now, text, cuts, marks))
            while sum(len(one.text) for one in self._recent) > MAX_RECENT_CHARS:
                self._recent.popleft()
        _apply(layout, spans, cuts, marks)
        return sent

    def forget(self, sent: Sent) -> None:
        """A request that failed wrote nothing, and its retry is no second sighting."""
        with self.lock, suppress(ValueError):
            self._recent.remove(sent)

    def _boundary(self, text: str, spans: list[_Span], size: int, settled: int) -> int:
        """The last place within `size` characters where a mark may stand."""
        for start, end, block, _, is_text, may_mark in reversed(spans):
            if end <= size and may_mark:
                return end
            if self._splits_text and start < size < end and is_text:
                last_word = start + len(block["text"].rstrip())
                cut = text.rfind("\n", start, min(size, last_word)) + 1
                if cut > settled and text[max(start, settled) : cut].strip():
                    return cut
        return 0


def _is_signed(span: _Span) -> bool:
    return span.block.get("type") in THINKING or "reasoningContent" in span.block


def _choose(text: str, wanted: set[int], read: int) -> tuple[int, ...]:
    marks = [read] if read else []
    for place in sorted(wanted, reverse=True):
        gains = (text[min(place, mark) : max(place, mark)].strip() for mark in marks)
        is_apart = place == len(text) or all(len(gain) >= MIN_GAIN_CHARS for gain in gains)
        if place >= MIN_PREFIX_CHARS and is_apart and place not in marks:
            marks.append(place)
    return tuple(marks)


def _may_cut(spans: list[_Span], place: int) -> bool:
    """Anthropic refuses a block of nothing but white space, so a cut must not leave one."""
    start, end, block, *_ = next(span for span in spans if place <= span.end)
    return place == end or bool(block.get("text", "")[place - start :].strip())


def _apply(layout: Layout, spans: list[_Span], cuts: Sequence[int], marks: Sequence[int]) -> None:
    """Sections with no cut and no mark stay as they were given."""
    places = (*cuts, *marks)
    changed = {id(s.section): s.section for s in spans if any(s.start < p <= s.end for p in places)}
    for section in changed.values():
        section.holder[section.field] = []
    for start, end, block, section, *_ in spans:
        if id(section) in changed:
            inner = [cut for cut in cuts if start < cut < end]
            for begin, stop in zip([start, *inner], [*inner, end], strict=True):
                piece = (
                    block | {"text": block["text"][begin - start : stop - start]}
                    if inner
                    else block
                )
                section.holder[section.field] += layout.marked(piece) if stop in marks else [piece]
