"""A caller's arguments, sorted into the request and our own options."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from continuum.calls import HINTS, Reply, Request, ReuseStepRecord, has_seed, is_local
from continuum.errors import InvalidRequest
from continuum.keys import canonical_request, one_spelling
from continuum.masks import Masks, masks_of
from continuum.pipeline.documents import Documents, has_unordered
from continuum.pipeline.ignoring import Ignored
from continuum.pipeline.inputs import inline_images, is_plain_text, plain_format
from continuum.policy import CacheMode
from continuum.protocols import Backend
from continuum.scope import Moment, Origin
from continuum.wire.parts import links_media

OWN_OPTIONS = frozenset(
    {"model", "name", "cache", "semantic", "ttl", "accept", "draw", "stream", "prompt_cache"}
    | {"mask", "prefetch"}
)
_SESSION_OPTIONS = frozenset({"max_cost", "prices"})
_CONNECTION_OPTIONS = frozenset(
    {"api_key", "auth_token", "base_url", "extra_headers", "extra_query", "headers", "timeout"}
)


@dataclass(slots=True)
class Call:
    model: str
    body: bytes
    """The canonical request. It is a copy, so the caller may go on to edit what it passed."""
    keyed_body: bytes
    """The same, with each message in one spelling, and without what the session ignores."""
    namespace: str
    name: str
    is_sampled: bool
    has_seed: bool
    cache: CacheMode = CacheMode.USE
    semantic: bool = True
    prompt_cache: bool = False
    ttl: float | None = None
    accept: Callable[[Reply], object] | None = None
    draw: str | None = None
    mask: Masks | None = None
    path: str | None = None
    """The node's, in a graph."""
    frame: tuple[str, str] | None = None
    """The fixed text before and after the variable part of the node's template."""
    sources: Collection[bytes] = ()
    """The keys of the replies that went into it."""
    moment: Moment | None = None
    """When it was asked for, which for a stream is before its step begins."""
    run: str = ""
    run_origin: Origin | None = None
    forecast: Callable[[], Sequence[Request]] = tuple
    on_dispatch: Callable[[], object] = tuple
    """Tells a graph that the call has its place in a line."""
    is_embedding: bool = False
    format_class: type | None = None
    rests_on_state: bool = False
    """On the provider's. Such a request may hold a tool's token, so nothing of it is kept."""
    is_finished: Callable[[dict[str, Any]], bool] | None = None
    waits: bool = True
    backend: Backend | str | None = None
    """See `Foreign`."""
    records: Collection[list[ReuseStepRecord]] = ()
    """Those of the `step` blocks around it."""
    site: str = ""
    """Where the user's code made it."""
    documents: Documents | None = None
    """If it has unordered parts. `body` has them as given, until a miss has chosen their order."""
    coming_documents: Callable[[], Sequence[Documents]] = tuple
    """Those of the calls to this model that wait behind it in a graph."""
    prefetch: bool = False
    prefetches: bytes = b""
    """If it is made only to fill a provider's cache: how the request that it is for will begin."""

    def add_option(self, name: str, value: Any, ignored: Ignored | None) -> None:
        """As if the caller of a chat had given it."""

        def added(body: bytes, options: Mapping[str, Any]) -> bytes:
            request = orjson.loads(body)
            return canonical_request("messages", request["messages"], request["options"] | options)

        option = {name: value}
        self.body = added(self.body, option)
        self.keyed_body = added(self.keyed_body, ignored.without(option) if ignored else option)

    def request(self, draw: str | None = None) -> Request:
        body = orjson.loads(self.body)
        if self.backend is None:  # else it is in a provider's own shape, and theirs to judge
            from continuum.validation import validate

            only_warms = self.rests_on_state and body["options"].get("max_tokens") == 0
            validate(
                body | {"options": body["options"] | {"max_tokens": 1}} if only_warms else body
            )
        prompt = body.get("prompt")
        as_messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else []
        messages = body.get("messages", as_messages)
        return Request(self.model.partition(":")[2], messages, body["options"], prompt, draw)


class Foreign(NamedTuple):
    """A call that someone else's code has built, in a shape of its own."""

    model: str
    kind: str
    content: object
    options: Mapping[str, Any]
    """All go into the key, also those with the name of one of ours."""
    backend: Backend | str
    """What can make the call; for `lookup`, a digest of all that decides the model's replies."""
    warns_of_waits: bool = False
    """Has no effect."""
    waits: bool = True
    """Whether it takes turns with identical calls. Who holds one miss must not wait for another."""
    site: str | None = None
    """Where the user's code made it, if that is not on the stack of the lookup."""
    is_finished: Callable[[dict[str, Any]], bool] | None = None
    """Of a reply's `raw`. One that fails this is neither stored nor served."""
    rests_on_state: bool = False
    """See `Call`. It is sent as it is, and its reply is not put to `accept`."""


def make_call(
    kind: str,
    content: object,
    options: Mapping[str, Any],
    namespace: str,
    ignored: Ignored | None = None,
) -> Call:
    """`kind` is "messages" or "prompt". A null option is one that was not given."""
    theirs: dict[str, Any] = {"temperature": 0}
    ours: dict[str, Any] = {}
    for name, value in options.items():
        if value is not None:
            (ours if name in OWN_OPTIONS else theirs)[name] = value
    if "extra_body" in theirs:
        theirs |= _extra_body(theirs.pop("extra_body"))
    if not _SESSION_OPTIONS.isdisjoint(theirs):
        raise _not_of_a_call(theirs)
    if not _CONNECTION_OPTIONS.isdisjoint(theirs):
        raise InvalidRequest(
            f"{min(_CONNECTION_OPTIONS & theirs.keys())!r} is not an option of a call, which is "
            "stored; give keys, headers and timeouts to the backend, as in OpenAIBackend(...)"
        )
    model = ours.pop("model", None)
    if not isinstance(model, str):
        raise InvalidRequest(f"model must be 'backend:name', not {model!r:.80}")
    if not HINTS.isdisjoint(theirs) and is_local(model):
        theirs = {name: value for name, value in theirs.items() if name not in HINTS}
    if (given_format := theirs.get("response_format")) is not None:
        theirs["response_format"] = plain_format(given_format)
    is_respelled, is_text = False, kind == "messages" and is_plain_text(content)
    if kind == "messages" and not is_text and isinstance(content, list | tuple):
        content = spelled = inline_images(content)
        is_respelled = any(one_spelling(message) is not message for message in spelled)
    call = _assemble(model, kind, content, theirs, ours, namespace, is_text)
    if isinstance(given_format, type):
        call.format_class = given_format
    if is_respelled or ignored:
        content = [*map(one_spelling, spelled)] if is_respelled else content
        keyed = ignored.without(theirs) if ignored else theirs
        call.keyed_body = canonical_request(kind, content, keyed)
    return call if is_text else _with_documents(call)


def make_foreign_call(
    foreign: Foreign, options: Mapping[str, Any], namespace: str, ignored: Ignored | None = None
) -> Call:
    """Of `options` only ours apply. With no temperature the call is sampled, as at a provider."""
    ours = {n: v for n, v in options.items() if n in _RULES and v is not None}
    theirs = {name: value for name, value in foreign.options.items() if value is not None}
    call = _assemble(foreign.model, foreign.kind, foreign.content, theirs, ours, namespace)
    call.backend, call.waits, call.is_finished = foreign.backend, foreign.waits, foreign.is_finished
    if foreign.rests_on_state:
        call.rests_on_state, call.prompt_cache, call.accept = True, False, None
    elif (accept := call.accept) and (is_finished := foreign.is_finished):
        # A reply that may be a failure is for the caller's own client to judge.
        call.accept = lambda reply: (reply.raw and not is_finished(reply.raw)) or accept(reply)
    if ignored:
        if (keyed := ignored.without(theirs)) != theirs:
            call.keyed_body = canonical_request(foreign.kind, foreign.content, keyed)
        call.keyed_body = ignored.without_call_ids(call.keyed_body)
        if isinstance(foreign.backend, str):  # its caller sends it, so no label need be kept
            call.body = call.keyed_body
    if foreign.kind == "embedding":
        call.name, call.is_embedding, call.is_sampled = ours.get("name", "embed"), True, False
        call.semantic, call.accept, call.draw, call.mask = False, None, None, None
    return _with_documents(call)


def _with_documents(call: Call) -> Call:
    if has_unordered(call.body):
        call.documents = documents = Documents(call.body)
        call.keyed_body = documents.as_sets(call.keyed_body)
        call.body = orjson.dumps(documents.request(documents.given))
    return call


def _assemble(
    model: str,
    kind: str,
    content: object,
    theirs: Mapping[str, Any],
    ours: dict[str, Any],
    namespace: str,
    is_text: bool = False,
) -> Call:
    body = canonical_request(kind, content, theirs)
    name = "chat" if kind == "messages" else "generate"
    is_sampled = theirs.get("temperature") != 0
    call = Call(model, body, body, namespace, name, is_sampled, has_seed(theirs))
    if ours:
        check_own_options(ours)
        ours.pop("stream", None)
        for option, value in ours.items():
            setattr(call, option, _CASTS[option](value) if option in _CASTS else value)
    # What is behind an address is not in the key, so a reply keeps only for as long as is said.
    may_link = not is_text and call.cache is CacheMode.USE and call.ttl is None
    if may_link and b'url":"' in body and links_media(orjson.loads(body).get("messages")):
        call.cache = CacheMode.STATE
    return call


def _extra_body(fields: object) -> dict[str, Any]:
    """The SDKs' way to give a vendor's options. Here they may also be given directly."""
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise InvalidRequest(f"extra_body must be a dict of options, not a {type(fields).__name__}")
    if taken := fields.keys() & {"model", "messages", "prompt", "stream"}:
        raise InvalidRequest(f"extra_body cannot give {min(taken)!r}")
    return {name: value for name, value in fields.items() if value is not None}


def _is_mask(given: object) -> bool:
    masks_of(given)  # which raises, with the cause
    return True


_MODES = tuple(CacheMode)
_CASTS: dict[str, Callable[[Any], Any]] = {"draw": str, "cache": CacheMode, "mask": masks_of}
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (lambda name: isinstance(name, str) and _is_unicode(name), "text"),
    "cache": (lambda mode: mode in _MODES, f"one of {', '.join(_MODES)}"),
    "semantic": (lambda flag: isinstance(flag, bool), "True or False"),
    "prompt_cache": (lambda flag: isinstance(flag, bool), "True or False"),
    "prefetch": (lambda flag: isinstance(flag, bool), "True or False"),
    "ttl": (lambda ttl: type(ttl) in (int, float) and 0 <= ttl < 1e12, "a number of seconds"),
    "accept": (callable, "a function of the Reply"),
    "draw": (lambda draw: type(draw) in (int, str), "an integer or text"),
    "mask": (_is_mask, "a list of names and patterns"),
    "stream": (lambda flag: flag is False, "left out; use session.stream"),
}


def _not_of_a_call(options: Mapping[str, Any]) -> InvalidRequest:
    name = min(_SESSION_OPTIONS & options.keys())
    return InvalidRequest(f"{name} is for a whole session: give it to Session.open")


def check_own_options(options: Mapping[str, Any]) -> None:
    if not _SESSION_OPTIONS.isdisjoint(options):
        raise _not_of_a_call(options)
    for name, value in options.items():
        if name in _RULES and value is not None and not _RULES[name][0](value):
            raise InvalidRequest(f"{name} must be {_RULES[name][1]}, not {value!r:.80}")


def check_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not _is_unicode(namespace):
        raise InvalidRequest(f"a namespace must be text, not {namespace!r:.80}")
    return namespace


def _is_unicode(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)
