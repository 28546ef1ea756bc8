"""The options that a local model implements. Any other is refused by name."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from continuum.backends.local.engine.penalties import Penalties
from continuum.backends.local.engine.sampler import Sampler
from continuum.calls import HINTS, Request, has_seed
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.sizes import check_count

DEFAULT_MAX_TOKENS = 1024
MAX_BIAS = 100
MAX_PENALTY = 10**6

_OF_THE_TEMPLATE = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
_IMPLEMENTED = {
    *("max_tokens", "max_completion_tokens", "stop", "ignore_eos", "logprobs", "top_logprobs"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "repeat_penalty"),
    *("response_format", "tool_choice", "parallel_tool_calls", *_OF_THE_TEMPLATE),
    *("date", "add_generation_prompt"),
}
_LABELS = {"user", "metadata", "store", "prompt_cache_key", "safety_identifier", "service_tier"}
_WITHOUT_EFFECT = {
    "verbosity",
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
"""One that no open model is trained on, and the settings of samplers that `_NEUTRAL` keeps off."""
_NEUTRAL: dict[str, Any] = {
    "n": 1,  # a call for several choices has been made into a call for each by now
    "modalities": ["text"],
    "reasoning_format": "auto",
    "repeat_last_n": -1,
    "skip_special_tokens": True,
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), 1),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), 0),
    **dict.fromkeys(("top_a", "min_tokens"), 0),
}
"""Other servers' options, at the values that ask for what is done anyway."""


@dataclass(frozen=True, slots=True)
class Options:
    max_tokens: int
    stop: tuple[str, ...]
    ignore_eos: bool
    logprobs: int | None
    """How many of the likeliest ids to give at each position."""
    top_logprobs: int | None
    """The same for OpenAI's form, which spells the tokens out, the drawn one too."""
    penalties: Penalties
    sampler: Sampler


def read_options(request: Request, vocab_size: int) -> Options:
    given = request.options
    for name in sorted(given.keys() - _IMPLEMENTED - _LABELS - _WITHOUT_EFFECT - HINTS):
        if name not in _NEUTRAL:
            raise InvalidRequest(f"a local model does not implement the option {name!r}")
        if given[name] != _NEUTRAL[name]:
            raise InvalidRequest(f"a local model implements {name!r} only as {_NEUTRAL[name]!r}")
    for name in _OF_THE_TEMPLATE:
        if request.prompt is not None and given.get(name):
            raise InvalidRequest(f"{name!r} needs the chat template, which generate does not use")
    if not isinstance(ignore_eos := given.get("ignore_eos", False), bool):
        raise InvalidRequest(f"ignore_eos must be True or False, not {ignore_eos!r:.80}")

    logprobs, top_logprobs = given.get("logprobs", "top_logprobs" in given), None
    if isinstance(logprobs, bool):  # as in chat completions, where top_logprobs gives the number
        top_logprobs = given.get("top_logprobs", 0) if logprobs else None
        logprobs = None if top_logprobs is None else max(1, top_logprobs)
    if logprobs is not None and check_count(logprobs, "logprobs", minimum=0) > vocab_size:
        raise InvalidRequest(
            f"logprobs must be at most {vocab_size}, the size of the vocabulary, not {logprobs}"
        )
    max_tokens = given.get("max_completion_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS))
    stop = given.get("stop", ())
    seed = digest(str(given["seed"]), ascii(request.draw)) if has_seed(given) else os.urandom(32)
    min_p = _number(given, "min_p", 0, lambda share: 0 <= share <= 1, "from 0 to 1")
    return Options(
        max_tokens=sys.maxsize if max_tokens == -1 else max_tokens,
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        ignore_eos=ignore_eos,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
        penalties=_penalties(given, vocab_size),
        sampler=Sampler(
            given["temperature"], given.get("top_p", 1), given.get("top_k", 0), seed, min_p
        ),
    )


def _penalties(given: Mapping[str, Any], vocab_size: int) -> Penalties:
    within = f"from -{MAX_PENALTY:,} to {MAX_PENALTY:,}"
    frequency, presence = (
        _number(given, name, 0, lambda amount: abs(amount) <= MAX_PENALTY, within)
        for name in ("frequency_penalty", "presence_penalty")
    )
    within = f"from {1 / MAX_PENALTY:f} to {MAX_PENALTY:,}"
    factors = {
        _number(given, name, 1, lambda factor: 1 / MAX_PENALTY <= factor <= MAX_PENALTY, within)
        for name in ("repetition_penalty", "repeat_penalty")
    } - {1}
    if len(factors) > 1:
        raise InvalidRequest("repeat_penalty is another name for repetition_penalty; give one")
    bias = _bias(given.get("logit_bias", {}), vocab_size)
    return Penalties(frequency, presence, min(factors, default=1), bias)


def _number(
    given: Mapping[str, Any], name: str, default: float, fits: Callable[[float], bool], within: str
) -> float:
    value: float = given.get(name, default)
    if type(value) not in (int, float) or not fits(value):
        raise InvalidRequest(f"{name} must be a number {within}, not {value!r:.80}")
    return value


def _bias(given: object, vocab_size: int) -> dict[int, float]:
    """OpenAI's object, or llama.cpp's list of pairs, where false bans a token."""
    pairs = [*map(list, given.items())] if isinstance(given, dict) else given
    bias = {}
    for pair in pairs if isinstance(pairs, list) else [pairs]:
        match pair:
            case [int() | str() as token, int() | float() as amount] if amount is not True:
                digits = str(token)
            case _:
                raise InvalidRequest(
                    f"logit_bias must map token ids to numbers, but has {pair!r:.80}"
                )
        if not (digits.isdecimal() and len(digits) < 10 and int(digits) < vocab_size):
            raise InvalidRequest(
                f"logit_bias has {token!r:.80}, which is no id in the vocabulary of {vocab_size}"
            )
        bias[int(digits)] = -MAX_BIAS if amount is False else max(-MAX_BIAS, min(amount, MAX_BIAS))
    return bias
