"""The part of a call that the semantic tier may match loosely. All the rest must be equal."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from continuum.calls import Reason, Reply, Request
from continuum.keys import digest
from continuum.stored import StoredReply

MAX_QUESTION_CHARS = 1000
_BREAKS = (re.compile(r"\n\s*\n"), re.compile(r"\n"), re.compile(r"(?<=[.!?:]) "))


class Question(NamedTuple):
    scope: bytes
    """A digest of model, namespace, options, draw, history, and the text around `text`."""
    text: str


@dataclass(frozen=True, slots=True)
class Outcome:
    """What the semantic tier made of a question."""

    reason: Reason
    detail: str = ""
    source: StoredReply | None = None
    """The reply to serve; in shadow mode, the one that would have been."""
    similarity: float = 0.0
    notes: Any = None
    """The tier's own, handed back to it with the backend's reply."""


def answer_of(entry: StoredReply) -> str | None:
    """What two replies must share to agree.

    None for one that calls a tool: its arguments come from the very words asked.
    """
    reply = Reply.from_json(entry.reply) if entry.reply else None
    return None if reply is None or reply.tool_calls else reply.text.strip()


def question_of(
    request: Request, identity: str, namespace: str, frame: tuple[str, str] | None
) -> Question | str:
    """The question, or why the call has none. `frame` is a template's text around its variable."""
    if request.prompt is not None:
        return "a raw prompt has no user turn"
    if not request.messages or request.messages[-1].get("role") != "user":
        return "the last message is not the user's"
    *history, turn = request.messages
    content = turn.get("content") or ""
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and part.get("type") in ("text", "input_text")
            for part in content
        ):
            return "the turn holds media or a tool result"
        content = "\n".join(part.get("text") or "" for part in content)
    if history and history[-1].get("role") == "tool":
        return "the turn follows a tool result"
    before, after = frame or ("", "")
    if not (content.startswith(before) and content[len(before) :].endswith(after)):
        before = after = ""
    rest = [history, {**turn, "content": None}, request.options, request.draw, before, after]
    scope = digest(identity, namespace, orjson.dumps(rest))
    return narrowed(scope, content[len(before) : len(content) - len(after)])


def narrowed(scope: bytes, text: str) -> Question | str:
    """A long text is a document with a request at one end, and the document must be equal.

    No embedding tells two questions apart behind pages that they share, and no verifier reads
    that far. So all but a short first and last paragraph, or sentence, joins the scope.
    """
    if not text.strip():
        return "the question is empty"
    if len(text) <= MAX_QUESTION_CHARS:
        return Question(scope, text)
    text, reach = text.strip(), MAX_QUESTION_CHARS // 2
    head, tail = text[:reach], text[-reach:]
    start = next((found.end() for rule in _BREAKS if (found := rule.search(head))), 0)
    ends = ([found.start() for found in rule.finditer(tail)] for rule in _BREAKS)
    end = len(text) - next((len(tail) - found[-1] for found in ends if found), 0)
    if start >= end or not (ends_text := text[:start] + text[end:]):
        return "the text is too long to compare, and has no short request at either end"
    return Question(digest(scope, text[start:end]), ends_text)
