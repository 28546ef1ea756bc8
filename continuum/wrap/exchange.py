"""What a transport decides about one request, with no I/O and no HTTP library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol, Self

import orjson

from continuum import ambient
from continuum.ambient import announce
from continuum.calls import Reply, ReuseStepRecord
from continuum.concurrency import Cancellation
from continuum.errors import BackendError, ContinuumError
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Hit, Miss
from continuum.protocols import Finished
from continuum.wire.api import MALFORMED, Api, Json
from continuum.wire.endpoints import finished
from continuum.wrap.errors import for_sdks, not_replayable
from continuum.wrap.sending import Sending

_STATEFUL, _UNFINISHED = "state that the provider keeps", "no finished reply"


class Host(Protocol):
    """The session, as a transport sees it."""

    def lookup(self, foreign: Foreign, cancellation: Cancellation | None = None) -> Hit | Miss: ...

    async def alookup(self, foreign: Foreign) -> Hit | Miss: ...

    def replays(self) -> bool: ...

    def admit_unrecorded(self) -> None: ...


class NotAReply(BackendError):
    """Ends the step with nothing stored. The caller gets what the provider sent."""


class Ending(NamedTuple):
    """A reply that was paid for, so that it has a step even if it cannot be stored."""

    finished: Finished
    why_unstored: str

    def commit(self, miss: Miss) -> Reply:
        with self._explained():
            return miss.commit(self.finished)

    async def acommit(self, miss: Miss) -> Reply:
        with self._explained():
            return await miss.acommit(self.finished)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        token = ambient.why_unstored.set(self.why_unstored)
        try:
            yield
        finally:
            ambient.why_unstored.reset(token)


class Exchange:
    def __init__(
        self, api: Api, url: str, headers: Mapping[str, str], content: bytes, host: Host
    ) -> None:
        """Raises one of `MALFORMED` for a request that cannot be a step."""
        body = orjson.loads(content)
        self._stores_every_step = host is ambient.recorder
        if is_stateful := api.rests_on_state(body):
            # A background job is answered later, and Ollama only loads or unloads a model.
            has_no_reply = body.get("background") or api.provider == "ollama"
            if has_no_reply or self._stores_every_step or host.replays():
                raise ValueError("it rests on state that the provider keeps")
            body = {api.prompt_field: []} | body  # the provider may keep the whole prompt
        self.api, self._body, self._streams = api, body, api.streams(url, body)
        asked = api.read_request(url, headers.items(), body)
        self.foreign = Foreign(*asked, is_finished=api.is_finished, rests_on_state=is_stateful)
        self.sending = Sending(api, headers, body, content, self._streams and not is_stateful)

    @classmethod
    def of(
        cls, api: Api, url: str, headers: Mapping[str, str], content: bytes, host: Host
    ) -> Self | None:
        """None for a request that is to pass through."""
        with suppress(*MALFORMED, RecursionError):
            return cls(api, url, headers, content, host)
        let_pass(api, host)
        return None

    def hit(self, reply: Reply, restates_usage: bool) -> tuple[list[tuple[bytes, bytes]], bytes]:
        """The response's headers and content."""
        assert reply.raw
        api, whole = self.api, self.api.as_hit(reply.raw) if restates_usage else reply.raw
        if self._streams:
            kind, content = api.framing.media_type, api.encode(api.render_stream(whole, self._body))
        else:
            kind, content = "application/json", api.render_reply(whole)
        own = {"content-type": kind, **api.hit_headers(reply)}
        headers = [(name.encode(), value.encode()) for name, value in own.items()]
        return headers + step_headers(reply.step), content

    def reader(self, status: int, headers: Mapping[str, str]) -> StreamReader | None:
        """None for a response that is to be read whole."""
        is_stream = self._streams and self.api.is_stream(status, headers)
        return StreamReader(self.api, self.sending.asks_usage) if is_stream else None

    def ending(self, status: int, response: Json | bytes) -> Ending:
        if status != 200:
            failure = NotAReply(f"the provider answered with the status {status}")
            failure.status = status
            raise failure
        try:
            whole = orjson.loads(response) if isinstance(response, bytes) else response
            reply = self.api.read_reply(whole)
            reply.to_json()
            why = "" if self.api.is_finished(reply.raw or {}) else _UNFINISHED
            if why and self._stores_every_step:
                raise ValueError("its reason to end may be a failure")
        except Exception as error:
            raise NotAReply(f"the provider's response is no finished reply: {error!r}") from None
        return Ending(finished(reply), _STATEFUL if self.foreign.rests_on_state else why)


def let_pass(api: Api, host: Host) -> None:
    """For a model call that cannot be a step."""
    if host.replays():
        why = "it is malformed, or rests on state that the provider keeps"
        raise not_replayable(f"a call to {api.route}", why)
    with sdk_errors():
        host.admit_unrecorded()
    announce(_STATEFUL)


class StreamReader:
    """Assembles a stream's reply while its bytes go by."""

    def __init__(self, api: Api, hides_usage: bool) -> None:
        self._api, self._framing, self._assembler = api, api.framing(), api.assembler()
        self._hides_usage, self._is_sound, self._has_reason = hides_usage, True, False
        self.tail = b""
        """The events from the reason to end on, held until the reply is stored: clients hang up."""

    @property
    def is_whole(self) -> bool:
        return self._is_sound and self._assembler.has_ended

    def feed(self, chunk: bytes) -> bytes:
        """What may be passed on now. An empty chunk is the end."""
        passed = b"".join(raw for raw, data in self._framing.feed(chunk) if self._takes(data))
        self.tail += passed
        if self.is_whole or (self._is_sound and self._has_reason) or not chunk:
            return b""
        passed, self.tail = self.tail, b""
        return passed

    def _takes(self, data: object) -> bool:
        """Says whether the caller is to see the event."""
        try:
            if data and self._is_sound and not self._assembler.has_ended:
                self._assembler.push(data)
                self._has_reason = self._api.has_reason(self._assembler.response)
                return not (self._hides_usage and self._api.is_usage(data))
        except Exception:  # whatever is wrong with it, the caller gets the stream
            self._is_sound = False
        return True

    def response(self) -> Json:
        self.feed(b"")
        if not self.is_whole:
            raise NotAReply("the stream failed, or broke off")
        return self._assembler.response


def reuse_headers(
    tier: str, tokens_saved: int | None, step_id: str = ""
) -> list[tuple[bytes, bytes]]:
    values = {"tier": tier, "tokens-saved": tokens_saved, "step": step_id or None}
    return [
        (f"x-continuum-{n}".encode(), str(v).encode()) for n, v in values.items() if v is not None
    ]


def step_headers(step: ReuseStepRecord) -> list[tuple[bytes, bytes]]:
    return reuse_headers(step.tier, step.tokens_saved, step.id)


@contextmanager
def sdk_errors() -> Iterator[None]:
    """For a block that looks up or commits. A response that is no reply just ends it."""
    try:
        yield
    except NotAReply:
        announce(_UNFINISHED)
    except ContinuumError as error:
        raise for_sdks(error) from error.__cause__
