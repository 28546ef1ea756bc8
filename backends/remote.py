"""What the providers' backends share: slots, warming, reading a stream, and errors.

Timeouts and retries are the SDKs' own. They wait for as long as `Retry-After` says.
"""

from __future__ import annotations

import re
import socket
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import orjson

from continuum.ambient import handled, is_last
from continuum.calls import Delta, Request
from continuum.concurrency import Cancellation, ForkSafe
from continuum.errors import BackendError, ContinuumError, InvalidRequest, describe
from continuum.keys import digest
from continuum.policy import ReusePolicyKind
from continuum.prompt_cache import Plan, PromptCache
from continuum.prompt_cache.layouts import layout_of
from continuum.prompt_cache.warming import POLL_SECONDS
from continuum.protocols import Context, Events, Facts, HostedBackend
from continuum.sizes import check_count
from continuum.wire.api import MALFORMED, Api, Json, StreamError
from continuum.wire.endpoints import endpoint_identity, finished, keyed_fields

if TYPE_CHECKING:
    import httpx2

_MAX_QUIRKS = 1024
_SIGNS = {
    "temperature": "temperature",
    "stream_options": "stream_options",
    "max_tokens": "use .{0,2}max_completion_tokens",
}
"""Reasoning models refuse our default temperature, and OpenAI's the older name of the limit."""


class RemoteBackend(ForkSafe, HostedBackend):
    _api: Api

    def __init__(
        self,
        base_url: str,
        api_key: str | None,
        timeout: float,
        max_retries: int,
        max_concurrency: int,
        headers: Mapping[str, str] | None,
        version: str,
        splits_text: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(base_url, str) or not base_url.startswith(("http://", "https://")):
            raise InvalidRequest("base_url must start with http:// or https://")
        if api_key is not None and not (isinstance(api_key, str) and _fits_a_header(api_key)):
            raise InvalidRequest("api_key must be printable ASCII with no spaces or line breaks")
        if type(timeout) not in (int, float) or not 0 < timeout < 1e9:
            raise InvalidRequest(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._base_url, self._api_key, self._headers = base_url, api_key, dict(headers or {})
        self.timeout, self.max_retries = timeout, check_count(max_retries, "max_retries", 0)
        self.max_concurrency = check_count(max_concurrency, "max_concurrency")
        self._settings = ascii([str(version), sorted(keyed_fields(self._headers.items()).items())])
        self._prompt_cache = PromptCache(splits_text)
        self._refused: set[tuple[str, str]] = set()
        """(model, field): what a model has refused."""
        self.after_fork()

    def after_fork(self) -> None:
        self._slots = threading.Semaphore(self.max_concurrency)
        self._client: Any = None

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        return digest(endpoint_identity(self._base_url, model), self._settings).hex()

    def is_finished(self, response: Json) -> bool:
        return self._api.is_finished(response)

    def rests_on_state(self, model: str, request: Json) -> bool:
        body = {**request["options"], "model": model, "messages": request.get("messages")}
        try:
            return self._rests_on_state(body)
        except MALFORMED:  # it is about to be refused by name
            return False

    @abstractmethod
    def _rests_on_state(self, body: Json) -> bool:
        """Of a request in OpenAI's style."""

    @abstractmethod
    def _connect(self) -> Any:
        """The SDK's client. It is made for the first miss, so that a hit needs no key."""

    @abstractmethod
    def _post(self, client: Any, api: Api, body: Json) -> httpx2.Response:
        """The response, with its body still to be read."""

    def _plan(
        self,
        api: Api,
        body: Json,
        context: Context,
        body_of: Callable[[Request], Json],
        goes_on: bool = False,
    ) -> Plan:
        if context.policy.kind is not ReusePolicyKind.NEVER:
            coming, owner = [], digest(context.namespace, body["model"])
            for foreseen in context.forecast() if layout_of(api, body["model"]) else ():
                with suppress(InvalidRequest):  # it will fail in its turn
                    coming.append(body_of(foreseen))
            with suppress(*MALFORMED):  # it is for the provider to judge
                return self._prompt_cache.plan(
                    api, body["model"], body, owner, coming=coming, goes_on=goes_on
                )
        return Plan(self._prompt_cache)

    def _events(self, api: Api, body: Json, plan: Plan, cancellation: Cancellation) -> Events:
        try:
            plan.wait(cancellation)
            with self._slot(cancellation), self._errors(body["model"], cancellation):
                response = self._send(api, body, plan)
                with closing(response), _interruptible(response, cancellation):
                    whole: Json = {}
                    for news in _read(response, api):
                        cancellation.check()
                        if not isinstance(news, Delta):
                            whole = news
                        elif news != Delta():
                            plan.end(has_written=True)
                            yield news
                reply = api.read_reply(whole)
            plan.end(has_written=True)
            yield finished(reply)
        finally:
            plan.end(has_written=False)

    def _send(self, api: Api, body: Json, plan: Plan) -> httpx2.Response:
        with self.lock:
            client = self._client = self._client or self._connect()
            refused = [field for model, field in self._refused if model == body["model"]]
        for field in refused:
            body = _without(field, body)
        while True:
            marked = plan.changes
            try:
                post = partial(self._post, client, api, body | marked)
                return handled(post) if is_last(self) else post()
            except Exception as error:
                if not (field := _refused_field(error, body)):
                    if marked and plan.drops_marks(getattr(error, "status_code", None)):
                        continue
                    raise
            body = _without(field, body)
            with self.lock:
                if len(self._refused) < _MAX_QUIRKS:
                    self._refused.add((body["model"], field))

    @contextmanager
    def _slot(self, cancellation: Cancellation) -> Iterator[None]:
        slots, give_up_at = self._slots, time.monotonic() + self.timeout
        while not slots.acquire(timeout=POLL_SECONDS):
            cancellation.check()
            if time.monotonic() > give_up_at:
                raise BackendError(
                    f"all {self.max_concurrency} calls that max_concurrency allows were busy for "
                    f"{self.timeout} s; a stream counts until it is read or closed"
                )
        try:
            cancellation.check()
            yield
        finally:
            slots.release()

    @contextmanager
    def _errors(self, model: str, cancellation: Cancellation) -> Iterator[None]:
        try:
            yield
        except ContinuumError:
            raise
        except Exception as error:
            cancellation.check()
            problem = "sent an unusable response" if isinstance(error, MALFORMED) else "failed"
            message = f"{model!r} {problem}: {describe(error)}"
            key = getattr(self._client, "api_key", None)
            failure = BackendError(message.replace(key, "[API key]") if key else message)
            if isinstance(error, StreamError):
                failure.body = error.body
            elif hasattr(error, "status_code") and (response := getattr(error, "response", None)):
                failure.status, failure.headers = response.status_code, dict(response.headers)
                with suppress(ValueError):
                    text = response.text.replace(key, "[API key]") if key else response.text
                    failure.body = orjson.loads(text)
            raise failure from (None if key and key in message else error)


def _refused_field(error: Exception, body: Json) -> str:
    """The field that an error names, if the request means the same in another form."""
    if getattr(error, "status_code", None) in (400, 422):
        for field, sign in _SIGNS.items():
            if re.search(sign, str(error), re.IGNORECASE) and _without(field, body) != body:
                return field
    return ""


def _without(field: str, body: Json) -> Json:
    if field not in body or (field == "temperature" and body[field] != 0):
        return body
    rest = {name: value for name, value in body.items() if name != field}
    return {"max_completion_tokens": body[field], **rest} if field == "max_tokens" else rest


def _fits_a_header(key: str) -> bool:
    return key.isascii() and key.isprintable() and " " not in key


def _read(response: httpx2.Response, api: Api) -> Generator[Delta | Json, None, None]:
    """The deltas, and last the whole response."""
    if not api.is_stream(response.status_code, response.headers):
        yield orjson.loads(response.read())
        return
    framing, assembler = api.framing(), api.assembler()
    for chunk in chain(response.iter_bytes(), [b""]):  # to its end, which keeps the connection
        for _, data in framing.feed(chunk):
            if data and not assembler.has_ended:
                yield assembler.push(data)
    if not assembler.has_ended:
        raise ValueError("the stream broke off before its end")
    yield assembler.response


@contextmanager
def _interruptible(response: httpx2.Response, cancellation: Cancellation) -> Iterator[None]:
    """Only shutting its socket down wakes a thread that waits for a silent provider."""
    reading = [response]

    def interrupt() -> None:
        for one in reading[:]:
            if not one.is_closed and (stream := one.extensions.get("network_stream")):
                with suppress(OSError, AttributeError):
                    socket.socket.shutdown(stream.get_extra_info("socket"), socket.SHUT_RDWR)

    cancellation.on_request(interrupt)
    try:
        yield
    finally:
        reading.clear()
