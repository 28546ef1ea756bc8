"""The part of a call that the semantic tier may match loosely. All the rest must be equal."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from continuum.calls import Reason, Request
from continuum.keys import digest
from continuum.stored import StoredReply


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
    return Question(scope, content[len(before) : len(content) - len(after)])
