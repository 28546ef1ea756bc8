"""What a provider's API says about itself. It does no I/O, and knows no HTTP library."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import orjson

from continuum.calls import Delta, Reply
from continuum.wire.endpoints import endpoint_identity, keyed_fields

Json = dict[str, Any]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of an unexpected shape raises."""

EVENTS = "<events>"
"""The field of a stored response that holds its stream's events, where those must be kept."""

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Framing(Protocol):
    """How a stream's bytes divide into events. One is made for each stream."""

    media_type: ClassVar[str]

    def feed(self, chunk: bytes) -> Iterable[tuple[bytes, Any]]:
        """The bytes and any data of each event that this completes. An empty chunk is the end."""

    @staticmethod
    def encode(event: Any) -> bytes: ...


class Assembler(Protocol):
    """Builds, from a stream, the response that a plain call would have given."""

    response: Json
    has_ended: bool

    def push(self, data: Any) -> Delta:
        """What one event's data adds. Raises `StreamError`, or one of `MALFORMED`."""


class Translation(Protocol):
    """A request for one of the session's own models, and its reply in the API's shapes."""

    prompt: Any
    options: Json

    def whole(self, reply: Reply) -> Json: ...

    def opening(self) -> Iterable[object]: ...

    def events(self, delta: Delta) -> Iterable[object]: ...

    def closing(self, reply: Reply) -> Iterable[object]: ...


class StreamError(Exception):
    """The provider sent an error in place of the next event."""

    def __init__(self, body: Json) -> None:
        super().__init__(orjson.dumps(body).decode())
        self.body = body


class Refusal(Exception):
    """An error of the server's. A provider's own `body` is passed on as it came."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers or {}
        self.body: Json | None = None


class Asked(NamedTuple):
    """A request as the tiers key it. With no `temperature` among its options, it is sampled."""

    model: str
    kind: str
    content: object
    options: Json
    identity: str


class Api(ABC):
    provider: str
    route: str
    """How the URL's path ends; `{model}` stands for that field. It and `provider` are in keys."""
    other_routes: tuple[str, ...] = ()
    """Those that give the same replies, as a stream's may."""
    kind, prompt_field = "messages", "messages"
    framing: type[Framing]
    assembler: Callable[[], Assembler]
    last_event: object = None
    """One on which clients hang up."""
    field_pattern = "[^/]+"
    """What a field of the route may be."""
    sampling_fields: tuple[str, ...] = ()
    """The objects that may hold `temperature` and `seed`, if not just the body, which is ""."""
    unkeyed: frozenset[str] = frozenset()
    """Its own fields, headers and query fields that cannot change a reply."""

    def match(self, path: str) -> re.Match[str] | None:
        return next((found for route in self._patterns if (found := route.search(path))), None)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        field, routes = rf"(?P<\1>{self.field_pattern})", (self.route, *self.other_routes)
        return [re.compile(re.sub(r"\\{(\w+)\\}", field, re.escape(r)) + "$") for r in routes]

    # Requests

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        """Raises one of `MALFORMED` for a request that is for the provider alone to judge."""
        parts = urlsplit(url)
        found = self.match(path := unquote(parts.path))
        assert found
        options: Json = body | found.groupdict()
        content, model = options.pop(self.prompt_field), options.pop("model", None)
        model = "" if model is None else model  # at Azure the URL has the deployment
        options.pop("stream", None)
        options.pop("stream_options", None)
        for name in self.unkeyed:
            options.pop(name, None)
        query = parse_qs(parts.query, keep_blank_values=True)
        options["<http>"] = {
            "route": self.route,
            "headers": keyed_fields(h for h in headers if h[0].lower() not in self.unkeyed),
            "query": keyed_fields((n, v[-1]) for n, v in query.items() if n not in self.unkeyed),
        }
        if self.sampling_fields:
            holders = [body.get(field) or {} if field else body for field in self.sampling_fields]
            for name in ("temperature", "seed"):
                if name in options:
                    options["<http>"][name] = options[name]
                options[name] = next((h[name] for h in holders if h.get(name) is not None), None)
        if not isinstance(content, str | list) or not isinstance(model, str):
            raise TypeError("the prompt or the model has another shape")
        if self.kind == "messages" and isinstance(content, str):
            options["<http>"]["text"], content = True, [{"role": "user", "content": content}]
        if self.kind == "messages" and not all(type(message) is dict for message in content):
            raise TypeError("a message is no object")
        endpoint = f"{parts.scheme}://{parts.netloc}{path[: found.start()]}"
        model = model or "default"
        identity = endpoint_identity(endpoint, model)
        return Asked(f"{self.provider}:{model}", self.kind, content, options, identity)

    def streams(self, url: str, body: Json) -> bool:
        return body.get("stream") is True

    @abstractmethod
    def rests_on_state(self, body: Json) -> bool:
        """Whether the answer depends on something that the provider keeps or fetches."""

    def read_logged(self, entry: Json) -> tuple[object, Json] | None:
        """The OpenAI-style messages and options of a log's entry, if it is one of this API's."""
        return None

    @property
    def translates(self) -> bool:
        """Whether the session's own models can be asked through it."""
        return type(self).translate is not Api.translate

    def translate(self, body: Json, model: str) -> Translation:
        """`model` is the session's name for the one that the body names."""
        raise Refusal(400, f"a served model cannot be asked at {self.route}", "model")

    # Streams that count tokens only when asked to

    def with_usage(self, body: Json) -> Json | None:
        """The request, changed to ask. None if it need not be."""
        return None

    def refuses_usage(self, status: int, content: bytes) -> bool:
        return False

    def is_usage(self, data: Any) -> bool:
        """Whether an event is there only because of `with_usage`."""
        return False

    # Replies

    def is_stream(self, status: int, headers: Mapping[str, str]) -> bool:
        return status == 200 and self.framing.media_type in headers.get("content-type", "")

    def has_reason(self, response: Json) -> bool:
        """Of one being assembled: whether its reason to end has come, on which clients hang up."""
        return False

    def has_read_prompt(self, chunk: bytes) -> bool:
        """Whether this piece of a stream shows that its prompt is in the provider's cache."""
        return True

    @abstractmethod
    def read_reply(self, response: Json) -> Reply:
        """With the response as its `raw`. Raises one of `MALFORMED` if it is no finished answer."""

    def is_finished(self, response: Json) -> bool:
        """Of one that `read_reply` took: whether it is surely no failure, and may be stored."""
        return True

    def hit_headers(self, reply: Reply) -> dict[str, str]:
        """Those of the provider's that its clients read."""
        return {}

    def render_reply(self, response: Json) -> bytes:
        return orjson.dumps(response)

    @abstractmethod
    def render_stream(self, response: Json, body: Json) -> Iterable[object]:
        """A response as the events that the request asked for, for `encode`."""

    def encode(self, events: Iterable[object]) -> bytes:
        return b"".join(map(self.framing.encode, events))

    def as_hit(self, response: Json) -> Json:
        """With the usage of a call that computed no token of its prompt."""
        return response

    def error_event(self, error: Json) -> Json:
        """What ends a stream that has failed with this body."""
        return error

    def render_error(self, refusal: Refusal) -> Json:
        """By default in OpenAI's shape."""
        general = "server_error" if refusal.status >= 500 else "invalid_request_error"
        error = {"message": str(refusal), "type": _ERROR_TYPES.get(refusal.status, general)}
        return {"error": {**error, "param": refusal.param, "code": refusal.code}}
