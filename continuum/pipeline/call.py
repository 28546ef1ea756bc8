"""A caller's arguments, sorted into the request and our own options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from continuum.calls import Reply, Request
from continuum.errors import InvalidRequest
from continuum.keys import canonical_request
from continuum.protocols import Backend

CACHE_MODES = ("use", "state", "reply", "refresh", "off", "only")
OWN_OPTIONS = frozenset({"model", "name", "cache", "semantic", "ttl", "accept", "draw", "stream"})


@dataclass(slots=True)
class Call:
    model: str
    body: bytes
    """The canonical request. It is a copy, so the caller may go on to edit what it passed."""
    namespace: str
    name: str
    is_sampled: bool
    has_seed: bool
    cache: str = "use"
    semantic: bool = True
    ttl: float | None = None
    accept: Callable[[Reply], object] | None = None
    draw: str | None = None
    path: str | None = None
    """The node's, in a graph."""
    frame: tuple[str, str] | None = None
    """The fixed text before and after the variable part of the node's template."""
    sources: Collection[bytes] = ()
    """The keys of the replies that went into it."""
    backend: Backend | None = None
    """One that is not in the registry, as for a wrapped client's call."""

    def request(self, draw: str | None = None) -> Request:
        from continuum.validation import validate

        body = orjson.loads(self.body)
        validate(body)
        prompt = body.get("prompt")
        as_messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else []
        messages = body.get("messages", as_messages)
        return Request(self.model.partition(":")[2], messages, body["options"], prompt, draw)


def make_call(kind: str, content: object, options: Mapping[str, Any], namespace: str) -> Call:
    """`kind` is "messages" or "prompt". A null option is one that was not given."""
    theirs: dict[str, Any] = {"temperature": 0}
    ours: dict[str, Any] = {}
    for name, value in options.items():
        if value is not None:
            (ours if name in OWN_OPTIONS else theirs)[name] = value
    model = ours.pop("model", None)
    if not isinstance(model, str):
        raise InvalidRequest(f"model must be 'backend:name', not {model!r:.80}")
    body, temperature = canonical_request(kind, content, theirs), theirs["temperature"]
    name = "chat" if kind == "messages" else "generate"
    call = Call(model, body, namespace, name, temperature != 0, "seed" in theirs)
    if ours:
        check_own_options(ours)
        ours.pop("stream", None)
        for option, value in ours.items():
            setattr(call, option, str(value) if option == "draw" else value)
    return call


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (lambda name: isinstance(name, str) and _is_unicode(name), "text"),
    "cache": (lambda mode: mode in CACHE_MODES, f"one of {', '.join(CACHE_MODES)}"),
    "semantic": (lambda flag: isinstance(flag, bool), "True or False"),
    "ttl": (lambda ttl: type(ttl) in (int, float) and 0 <= ttl < 1e12, "a number of seconds"),
    "accept": (callable, "a function of the Reply"),
    "draw": (lambda draw: type(draw) in (int, str), "an integer or text"),
    "stream": (lambda flag: flag is False, "left out; use session.stream"),
}


def check_own_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _RULES and value is not None and not _RULES[name][0](value):
            raise InvalidRequest(f"{name} must be {_RULES[name][1]}, not {value!r:.80}")


def check_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not _is_unicode(namespace):
        raise InvalidRequest(f"a namespace must be text, not {namespace!r:.80}")
    return namespace


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)
