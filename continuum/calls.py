"""The values of one LLM call: what is asked, what comes back, and the record of how."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

import orjson

from continuum.prices import Usage
from continuum.spending import format_costs

Message = dict[str, Any]
MASKED_VALUES = "masked"
"""The field of a stored reply's JSON that has the values which its request's key left out."""

REWRITTEN = "the chat template"
"""Begins the reason, in a lookup's detail, where that is what ended the cached prefix."""


@dataclass(frozen=True, slots=True)
class Request:
    """What a backend is asked. It is the backend's own copy."""

    model: str
    """The name after the backend's prefix."""
    messages: list[Message]
    """For a raw text prompt, one user message with that text."""
    options: dict[str, Any]
    """OpenAI's options and any unknown ones; none is null."""
    prompt: str | list[int] | None = None
    """Set by `generate`: to be continued as it is, with no chat template."""
    draw: str | None = None
    """Which sample of a sampled request this is."""


HINTS = frozenset(
    {"cache_prompt", "keep_alive", "id_slot", "n_cache_reuse", "prediction"}
    | {"prompt_cache_retention", "prompt_cache_options", "num_ctx", "timings_per_token"}
)
"""Options that tell other servers how to be quick. A local model has no use for them."""


def is_local(model: str) -> bool:
    """By the name alone, so that it holds in a replay where no backend can be loaded."""
    return model.startswith(("hf:", "ollama:"))


def has_seed(options: Mapping[str, Any]) -> bool:
    """-1 is how llama.cpp's and Ollama's clients ask for a random one."""
    return bool(options.get("seed", -1) != -1)


class Tier(enum.StrEnum):
    PREFIX_KV = "prefix_kv"
    GDN_STATE = "gdn_state"
    MEMO = "memo"
    SEMANTIC = "semantic"


class Reason(enum.StrEnum):
    """Why a tier did or did not save work."""

    HIT = "hit"
    FIRST_SEEN = "first_seen"
    EVICTED = "evicted"
    EXPIRED = "expired"
    DAMAGED = "damaged"
    UNFINISHED = "unfinished"
    SAMPLED = "sampled"
    POLICY = "policy"
    NO_CHECKPOINT = "no_checkpoint"
    REJECTED = "rejected"
    VETO = "veto"
    NO_CONSENSUS = "no_consensus"
    SHADOW = "shadow"
    MODEL_CHANGED = "model_changed"
    UNAVAILABLE = "unavailable"
    NOT_APPLICABLE = "not_applicable"
    NOT_NEEDED = "not_needed"
    MASK_CONFLICT = "mask_conflict"


_MEANINGS = {
    Reason.HIT: "hit",
    Reason.FIRST_SEEN: "miss: first seen",
    Reason.EVICTED: "miss: evicted to keep within the budget",
    Reason.EXPIRED: "miss: expired",
    Reason.DAMAGED: "miss: the stored entry was damaged",
    Reason.UNFINISHED: "miss: the stored reply is not known to be a finished one",
    Reason.SAMPLED: "miss: sampled; pass a seed or a draw, or open with sampled='replay'",
    Reason.POLICY: "miss: not used, by policy",
    Reason.NO_CHECKPOINT: "miss: no checkpoint where the cached prefix ends",
    Reason.REJECTED: "miss: accept refused the stored reply",
    Reason.VETO: "miss: the verifier's veto",
    Reason.NO_CONSENSUS: "miss: its neighbours do not agree surely enough",
    Reason.SHADOW: "would have served, but runs in shadow mode",
    Reason.MODEL_CHANGED: "miss: the model changed",
    Reason.UNAVAILABLE: "miss: the tier failed",
    Reason.NOT_APPLICABLE: "does not apply",
    Reason.NOT_NEEDED: "not needed: a stored reply served",
    Reason.MASK_CONFLICT: "miss: the stored reply cannot take this request's masked values",
}


class TierLookup(NamedTuple):
    tier: Tier
    reason: Reason
    detail: str = ""

    @property
    def hit(self) -> bool:
        return self.reason is Reason.HIT

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.tier}: {_MEANINGS[self.reason]}{detail}"


class _Explainable:
    __slots__ = ("explainer",)  # set by the session; no part of the record's value
    explainer: Callable[[Any], list[str]]


@dataclass(slots=True)
class ReuseStepRecord(_Explainable):
    """What one LLM call reused and computed, in the model's own tokens."""

    node_name: str = ""
    id: str = ""
    model: str = ""
    namespace: str = ""
    key: str = ""
    """The memo key of the reply that this step was served, or made."""
    run: str = ""
    """The id of its graph's run; for a single call, its own."""
    started_at: float = 0.0
    seconds: float = 0.0
    seconds_saved: float = 0.0
    """What the stored reply took to make, or the skipped prefill would take at today's speed."""
    served_by: str = "backend"
    lookups: tuple[TierLookup, ...] = ()
    total_tokens: int = 0
    matched_len: int = 0
    """How many tokens of the prompt had KV pages."""
    prefix_hit_len: int = 0
    """How many were really skipped."""
    tokens_saved: int = 0
    tokens_sent: int = 0
    output_tokens: int = 0
    compute_steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """How many of the drafted tokens were right, and so took no pass of their own."""
    semantic_similarity: float = 0.0
    semantic_source: str = ""
    """The id of the step whose reply the semantic tier served, or in shadow mode would have."""
    usage: Usage | None = None
    """What its reply was billed for when it was made. Records of format 1 have none."""
    cost: float | None = None
    """In US dollars. This and the next two are None where the model has no price."""
    cost_saved: float | None = None
    """What Continuum spared."""
    cache_discount: float | None = None
    """What the provider's own cache took off `cost`, less its surcharge on writes."""
    call_site: str = ""
    """Where the user's code made a wrapped call, as "agent.py:12 in plan"."""
    order: list[list[int]] | None = None
    """For each `Unordered`, the places of its texts as the model read them for this reply."""
    prefetched_tokens: int = 0
    """Of `prefix_hit_len`, those that a prefetch had computed. They are not in `tokens_saved`."""
    masked: dict[str, int] | None = None
    """By mask, how many different values were left out of the key."""

    @property
    def cache_hit(self) -> bool:
        return self.prefix_hit_len > 0

    @property
    def gdn_hit(self) -> bool:
        return any(lookup.hit for lookup in self.lookups if lookup.tier is Tier.GDN_STATE)

    @property
    def memo_hit(self) -> bool:
        return self.served_by == Tier.MEMO

    @property
    def semantic_hit(self) -> bool:
        return self.served_by == Tier.SEMANTIC

    @property
    def hit(self) -> bool:
        return self.served_by != "backend" or self.prefix_hit_len > 0

    @property
    def tier(self) -> str:
        """The one tier to credit with this step's savings, or "backend" if there were none."""
        if self.served_by != "backend" or not self.cache_hit:
            return self.served_by
        return (Tier.GDN_STATE if self.gdn_hit else Tier.PREFIX_KV).value

    def explain(self) -> str:
        """Which tier served this step, and why each other did not."""
        head = (
            f"{self.node_name}: served by {self.served_by}, "
            f"{self.tokens_saved} of {self.total_tokens} prompt tokens saved"
        )
        checked = {lookup.tier for lookup in self.lookups}
        lines = [str(lookup) for lookup in self.lookups]
        if self.served_by == "backend":
            lines += [f"{tier}: not attached" for tier in Tier if tier not in checked]
        if self.drafted_tokens:
            lines.append(f"drafts: {self.accepted_tokens} of {self.drafted_tokens} tokens accepted")
        if self.prefetched_tokens:
            lines.append(f"prefetched: {self.prefetched_tokens} tokens, skipped but not saved")
        if self.order:
            lines.append(
                "unordered texts were sent in the order " + "; ".join(map(str, self.order))
            )
        if self.call_site:
            lines.append(f"called at {self.call_site}")
        if self.cost is not None:
            lines.append("money: " + format_costs(self.cost, self.cost_saved, self.cache_discount))
        if hasattr(self, "explainer"):
            lines += self.explainer(self)
        return "\n  ".join([head, *lines])

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _STEP_FIELDS}
        values["lookups"] = [
            {"tier": tier, "hit": reason is Reason.HIT, "reason": reason, "detail": detail}
            for tier, reason, detail in self.lookups
        ]
        values["usage"] = self.usage and self.usage._asdict()
        return values


_STEP_FIELDS = tuple(f.name for f in fields(ReuseStepRecord))
_step_values = attrgetter(*_STEP_FIELDS)
_NUM_NAMED = _STEP_FIELDS.index("usage")
"""The store deflates the names of format 1 away. A lone record has its other fields as a list."""
_NAMED, _LISTED = _STEP_FIELDS[:_NUM_NAMED], _STEP_FIELDS[_NUM_NAMED:]
_named_values, _listed_values = attrgetter(*_NAMED), attrgetter(*_LISTED)
_LISTED_DEFAULTS = _listed_values(ReuseStepRecord())


def dump_steps(steps: list[ReuseStepRecord]) -> bytes:
    """Several are a table under a row of names."""
    if len(steps) == 1:
        return orjson.dumps([_compact(steps[0])], default=list)
    return orjson.dumps([_STEP_FIELDS, *map(_step_values, steps)], default=list)


def _compact(step: ReuseStepRecord) -> dict[str, Any]:
    values, more = dict(zip(_NAMED, _named_values(step), strict=True)), [*_listed_values(step)]
    while more and more[-1] == _LISTED_DEFAULTS[len(more) - 1]:
        more.pop()
    return values | {"+": more}


def load_steps(data: bytes | str) -> list[ReuseStepRecord]:
    steps, rows = [], orjson.loads(data)
    if rows and isinstance(rows[0], list):
        rows = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    for values in rows:
        values.update(zip(_LISTED, values.pop("+", ()), strict=False))
        steps.append(step := ReuseStepRecord(**values))
        step.lookups = tuple(
            TierLookup(Tier(t), Reason(r), detail) for t, r, detail in step.lookups
        )
        step.usage = step.usage and Usage(*step.usage)
    return steps


_NO_STEP = ReuseStepRecord()


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a streamed reply. Tool calls come in OpenAI's chunk shape, with an `index`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    raw: Any = field(default=None, compare=False)
    """Free for a backend's own use; Continuum neither sets nor reads it."""
    reuse: tuple[str, int] | None = field(default=None, compare=False)
    """The step's tier and tokens saved, where they are known before its record is."""
    logprobs: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """The next of the reply's `token_logprobs`, from a local model as it runs."""

    def __str__(self) -> str:
        return self.text


@dataclass(slots=True)
class Reply:
    """A model's answer. Each caller gets a copy of its own."""

    text: str = ""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    finish_reason: str = "stop"
    tokens: list[int] | None = None
    logprobs: list[dict[int, float]] | None = None
    raw: dict[str, Any] | None = None
    """A provider's own response, with its parts in order; from a local model, any `choices`."""
    message_fields: dict[str, Any] | None = None
    """A provider's own fields that must go back with the message, such as signed thinking."""
    step: ReuseStepRecord = field(default_factory=lambda: _NO_STEP, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> Message:
        """The reply as the next entry of the history."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning and "reasoning" not in (self.message_fields or ()):
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = copy.deepcopy(self.tool_calls)
        return message | copy.deepcopy(self.message_fields or {})

    @property
    def _choices(self) -> list[dict[str, Any]]:
        return (self.raw or {}).get("choices") or [{}]

    @property
    def choices(self) -> list[Reply]:
        """All that `n` asked for. The first is this one, whose `usage` counts them all."""
        return [self, *map(self._from_choice, self._choices[1:])]

    @property
    def token_logprobs(self) -> list[dict[str, Any]] | None:
        """With `logprobs=True`, each token's text, bytes, `logprob` and `top_logprobs`."""
        return (self._choices[0].get("logprobs") or {}).get("content")

    def as_choice(self, index: int) -> dict[str, Any]:
        """In OpenAI's shape, with the ids that a local model gives."""
        said = {"index": index, "message": self.message, "finish_reason": self.finish_reason}
        return self._choices[0] | said | {"token_ids": self.tokens, "id_logprobs": self.logprobs}

    def _from_choice(self, choice: dict[str, Any]) -> Reply:
        message = choice.get("message") or {"content": choice.get("text")}
        return Reply(
            text=message.get("content") or "",
            reasoning=message.get("reasoning_content") or message.get("reasoning"),
            tool_calls=message.get("tool_calls") or [],
            finish_reason=choice.get("finish_reason") or "unknown",
            tokens=choice.get("token_ids"),
            logprobs=_by_id(choice.get("id_logprobs")),
            raw={"choices": [choice]},
            step=self.step,
        )

    def deltas(self) -> Iterator[Delta]:
        """The reply as a stream would give it."""
        if self.reasoning:
            yield Delta(reasoning=self.reasoning)
        if self.text:
            yield Delta(text=self.text)
        for index, call in enumerate(self.tool_calls):
            yield Delta(tool_calls=({"index": index, **copy.deepcopy(call)},))

    def to_json(self) -> bytes:
        values = {name: getattr(self, name) for name in _REPLY_FIELDS}
        return orjson.dumps(values, option=orjson.OPT_NON_STR_KEYS)

    @classmethod
    def from_json(cls, payload: bytes) -> Reply:
        values = orjson.loads(payload)
        values.pop(MASKED_VALUES, None)
        reply = cls(**values)
        if reply.logprobs:
            reply.logprobs = _by_id(reply.logprobs)
        return reply


def _by_id(logprobs: list[dict[Any, float]] | None) -> list[dict[int, float]] | None:
    """JSON has made the ids text."""
    return logprobs and [{int(k): v for k, v in top.items()} for top in logprobs]


_REPLY_FIELDS = tuple(f.name for f in fields(Reply) if f.name != "step")


def usage_of(prompt_tokens: int, completion_tokens: int, cached_tokens: int = 0) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
