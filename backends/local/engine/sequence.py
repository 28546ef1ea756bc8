"""One call inside the engine: its tokens so far, and the events that its caller reads."""

from __future__ import annotations

import copy
import queue
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from continuum.backends.local.chat.grammar import Constraint
from continuum.backends.local.chat.images import PromptImages
from continuum.backends.local.chat.parsing import ReplyParts
from continuum.backends.local.chat.text import Detokenizer, StopStrings
from continuum.backends.local.engine.drafts import Draft, Drafter
from continuum.backends.local.engine.logprobs import Spellings, logprobs_of
from continuum.backends.local.engine.options import Options
from continuum.backends.local.engine.penalties import Penalizer
from continuum.backends.local.engine.sampler import Logits
from continuum.calls import Delta, Reply, Tier, usage_of
from continuum.context import ContextCacheRequest, DecodeContext
from continuum.context.pages import Entry
from continuum.protocols import Context, Events, Finished, Probe


class Rescaling(NamedTuple):
    """Past so many tokens LongRoPE turns all of them anew, so a reply goes on in other state."""

    after_tokens: int
    resubmit: Callable[[], None]


@dataclass(eq=False)
class Sequence:
    """After `submit`, only the engine's thread touches it, `events` and `is_abandoned` aside."""

    prompt: list[int]
    context: Context
    options: Options
    max_tokens: int
    eos_ids: Collection[int]
    resume_points: Collection[int]
    threads: int
    detokenizer: Detokenizer
    parser: ReplyParts
    constraint: Constraint | None = None
    images: PromptImages | None = None
    spellings: Spellings | None = None
    """For log-probabilities in OpenAI's form."""
    prompt_ids: bytes = b""
    drafter: Drafter | None = None
    remember: Callable[[list[int]], None] | None = None
    """Takes the finished reply, for later drafts."""
    rescaling: Rescaling | None = None

    request: ContextCacheRequest | None = None
    is_prefilling: bool = True
    found: Probe | None = None
    """What the cache had when the sequence was first admitted."""
    prefix_hit_len: int = 0
    compute_steps: int = 0
    draft: Draft = field(default_factory=Draft)
    """This step's."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    seconds: float = 0.0
    """Its share of the forward passes: no loading, and no waiting for others."""
    seconds_saved: float = 0.0
    times_passed_over: int = 0
    wanted: Entry | None = None
    is_abandoned: bool = False
    finish_reason: str | None = None
    events: queue.SimpleQueue[Delta | Rescaling | Finished | BaseException] = field(
        default_factory=queue.SimpleQueue
    )

    def __post_init__(self) -> None:
        self.history = list(self.prompt)
        self.slots = DecodeContext([self.history])
        self._stops = StopStrings(self.options.stop)
        self._decoded: list[str] = []
        self._logprobs: list[dict[int, float]] = []
        self._entries: list[dict[str, Any]] = []
        self._num_entries_sent = 0
        penalties = self.options.penalties
        self._penalizer = None if penalties.is_neutral else Penalizer(penalties, self.prompt)

    @property
    def is_cancelled(self) -> bool:
        return self.is_abandoned or self.context.cancellation.requested

    @property
    def keyed_history(self) -> list[int]:
        """As the cache knows it: with each image's key in place of its placeholders."""
        if self.images is None:
            return self.history
        return self.images.keyed_prompt + self.history[len(self.prompt) :]

    @property
    def _tier(self) -> str:
        if not (self.found and self.prefix_hit_len):
            return "backend"
        return (Tier.GDN_STATE if self.found.hybrid else Tier.PREFIX_KV).value

    @property
    def headroom(self) -> int:
        """A reply's last token is never run, so it needs no room."""
        return min(1, len(self.prompt) + self.max_tokens - len(self.history) - 1)

    def plan_draft(self, num_sequences: int) -> Draft:
        limit = len(self.prompt) + self.max_tokens - len(self.history) - 1
        if self.rescaling:
            limit = min(limit, self.rescaling.after_tokens - len(self.history))
        return self.drafter.plan(limit, num_sequences) if self.drafter else Draft()

    def verify(self, drafts: list[int], logits: Logits) -> int:
        """Samples from each row until a token differs from its draft. Counts those that did not."""
        num_accepted = 0
        for row, drafted in zip(logits, [*drafts, None], strict=True):
            self._sample(row)
            if self.finish_reason or self.history[-1] != drafted:
                break
            num_accepted += 1
        self.drafted_tokens += len(drafts)
        self.accepted_tokens += num_accepted
        if self.drafter and self.draft.num_from_head and drafts:
            self.drafter.score_head(num_accepted, len(drafts))
        return num_accepted

    def _sample(self, logits: Logits) -> None:
        """Adds the next token, and decides whether it is the last."""
        position = len(self.history) - len(self.prompt)
        scores = self._penalizer.apply(logits) if self._penalizer else logits
        allowed = self.constraint.mask(scores) if self.constraint else scores
        self.history.append(token := self.options.sampler.draw(allowed, position))
        if self._penalizer:
            self._penalizer.push(token)
        if self.drafter:
            self.drafter.push(token)
        is_eos = token in self.eos_ids and not self.options.ignore_eos
        if self.options.logprobs is not None:
            own, top = logprobs_of(logits, token, self.options.logprobs)
            self._logprobs.append(top)
            if self.spellings and not is_eos:
                shown = top if self.options.top_logprobs else {}
                self._entries.append(self.spellings.entry(token, own, shown))
        is_whole = is_eos or (self.constraint is not None and self.constraint.completes(token))
        is_last = is_whole or position + 1 == self.max_tokens
        text = "" if is_eos else self.detokenizer.push(token)
        self._decoded.append(text + self.detokenizer.flush() if is_last else text)
        text = self._stops.push(self._decoded[-1], is_last)
        if is_last or self._stops.has_stopped:
            self.finish_reason = "stop" if is_whole or self._stops.has_stopped else "length"
            self.slots.finished.add(0)
        for delta in self.parser.push(text, self.finish_reason is not None):
            if self.context.streams:
                reuse = self._tier, self.prefix_hit_len
                entries = self._entries[self._num_entries_sent :]
                self._num_entries_sent += len(entries)
                logprobs = copy.deepcopy(tuple(entries)) if entries else ()
                self.events.put(replace(delta, reuse=reuse, logprobs=logprobs))

    def _raw(self) -> dict[str, Any] | None:
        """What a `Reply` has no field for, as an OpenAI-compatible server gives it."""
        choice: dict[str, Any] = {"logprobs": {"content": self._entries}} if self.spellings else {}
        if self._stops.has_stopped:
            said = "".join(self._decoded)
            choice["stop_reason"] = min((s for s in self.options.stop if s in said), key=said.find)
        return {"choices": [choice]} if choice else None

    def finished(self) -> Finished:
        assert self.finish_reason
        tokens, parser = self.history[len(self.prompt) :], self.parser
        if self.remember:
            self.remember(tokens)
        called = parser.tool_calls and self.finish_reason == "stop"
        reply = Reply(
            text=parser.text,
            reasoning=parser.reasoning or None,
            tool_calls=parser.tool_calls,
            usage=usage_of(len(self.prompt), len(tokens), self.prefix_hit_len),
            finish_reason="tool_calls" if called else self.finish_reason,
            tokens=tokens,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            raw=self._raw(),
        )
        return Finished(
            reply,
            self.found,
            self.prefix_hit_len,
            sends_suffix_only=True,
            compute_steps=self.compute_steps,
            prompt_ids=self.prompt_ids,
            seconds=self.seconds + self.seconds_saved,
            seconds_saved=self.seconds_saved,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )

    def read_events(self) -> Events:
        """Runs on the caller's thread."""
        try:
            while not isinstance(event := self.events.get(), Finished | BaseException):
                if isinstance(event, Rescaling):
                    self.rescaling = None  # no engine has the sequence now
                    event.resubmit()
                else:
                    yield event
        finally:
            self.is_abandoned = True
        if isinstance(event, BaseException):
            raise event
        yield event
