"""`lookup(call) -> Hit | Miss`: the way in for every kind of call."""

from __future__ import annotations

import weakref
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

from continuum.calls import Reply
from continuum.concurrency import Cancellation
from continuum.errors import BackendError
from continuum.pipeline.call import Call
from continuum.pipeline.masking import Masking
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.step import Step
from continuum.pipeline.streams import Steps, in_thread
from continuum.prompt_cache import PromptCache
from continuum.protocols import Finished
from continuum.tiers.memo import PendingReplies


@dataclass(slots=True)
class Hit:
    reply: Reply


class Miss:
    """Nothing is stored, so the caller makes the call. Identical calls wait until it has ended.

    `lookup` hands it over paused, so that one which an interrupt drops holds no one up for long.
    A `with` block resumes it, and at its end abandons it unless it was committed.
    """

    def __init__(self, step: Step) -> None:
        assert step.claim
        self._step, self._claim = step, step.claim
        self._when_dropped = weakref.finalize(self, step.end)
        self.pause()

    @property
    def cancellation(self) -> Cancellation:
        """Requested when the session closes."""
        return self._step._cancellation

    @property
    def prompt_cache(self) -> tuple[PromptCache, str] | None:
        """The session's, and the call's namespace, if the call has asked for it."""
        call = self._step._call
        return (self._step._runtime.prompt_cache, call.namespace) if call.prompt_cache else None

    def arranged(self, body: dict[str, Any], prompt_field: str) -> dict[str, Any] | None:
        """A provider's request with text in place of its unordered parts; None if it has none."""
        documents = self._step._call.documents
        return documents.fill(body, prompt_field, self._step.arrange()) if documents else None

    @property
    def masking(self) -> Masking | None:
        return self._step.masking

    def commit(self, outcome: Reply | Finished) -> Reply:
        """Stores and records the reply, and returns it as a later hit will."""
        with self:
            return self._step.commit(Finished(outcome) if isinstance(outcome, Reply) else outcome)

    def write_with(self, pending: PendingReplies) -> None:
        """Has `commit` leave the writing to `pending`. Only for a miss that no call waits for."""
        self._step.pending = pending

    async def acommit(self, outcome: Reply | Finished) -> Reply:
        try:  # on threads apart, or those who wait for it could take every one
            return await in_thread(partial(self.commit, outcome), Cancellation(), "commit")
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException | None = None) -> None:
        """Stores nothing, and lets the next identical call go. Once it has ended, does nothing."""
        self._step.end(error)
        self._when_dropped.detach()

    def pause(self) -> None:
        """While it waits for its reader. If that lasts, identical calls stop waiting for it."""
        self._claim.pause()

    def resume(self) -> None:
        self._claim.resume()

    def __enter__(self) -> Self:
        self.resume()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.abandon(error)


def lookup(runtime: Runtime, call: Call, cancellation: Cancellation) -> Hit | Miss:
    """Waits while an identical call is in flight."""
    step = Step(runtime, call, cancellation)
    try:
        if (reply := step.look_up()) is not None:
            return Hit(reply)
        return Miss(step)
    except BaseException as error:
        step.end(error)
        raise


async def alookup(runtime: Runtime, call: Call) -> Hit | Miss:
    cancellation = Cancellation()

    def look_up() -> Hit | Miss:
        if isinstance(found := lookup(runtime, call, cancellation), Miss):
            found.resume()
            cancellation.on_request(found._step.end)
        return found

    return await in_thread(look_up, cancellation)


def complete(runtime: Runtime, call: Call, cancellation: Cancellation) -> Reply:
    """A call whose miss goes to its backend."""
    if isinstance(found := lookup(runtime, call, cancellation), Hit):
        return found.reply
    try:
        next(_from_backend(found, call, cancellation, streams=False))
    except StopIteration as end:
        return cast("Reply", end.value)
    raise AssertionError("only a stream has deltas")


def serve(runtime: Runtime, call: Call, cancellation: Cancellation, streams: bool) -> Steps:
    """The same, as it is read."""
    if isinstance(found := lookup(runtime, call, cancellation), Miss):
        return (yield from _from_backend(found, call, cancellation, streams))
    reuse = (found.reply.step.tier, found.reply.step.tokens_saved)
    yield from (replace(delta, reuse=reuse) for delta in found.reply.deltas() if streams)
    return found.reply


def _from_backend(miss: Miss, call: Call, cancellation: Cancellation, streams: bool) -> Steps:
    finished, has_streamed = None, False
    with miss:
        try:
            with closing(miss._step.submit(streams)) as events:
                call.on_dispatch()
                for event in events:
                    if isinstance(event, Finished):
                        finished = event
                    elif streams:
                        has_streamed = True
                        miss.pause()
                        yield event
                        miss.resume()
        except KeyboardInterrupt:
            cancellation.request()  # the backend may have begun, with no one to read it
            raise
        except BackendError as error:
            masking = None if has_streamed else miss.masking
            if not (masking and masking.drops_thinking(error.status, str(error))):
                raise
            return (yield from _from_backend(miss, call, cancellation, streams))
        if finished is None:
            raise BackendError(f"the stream of {call.model!r} ended with no reply")
        if streams and not has_streamed:
            miss.pause()
            yield from finished.reply.deltas()
        return miss.commit(finished)
