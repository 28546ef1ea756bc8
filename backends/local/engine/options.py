"""The options that a local model implements. Any other is refused by name."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from continuum.backends.local.engine.sampler import Sampler
from continuum.calls import Request, has_seed
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.sizes import check_count

DEFAULT_MAX_TOKENS = 1024

_IMPLEMENTED = {
    *("max_tokens", "max_completion_tokens", "stop", "ignore_eos", "logprobs", "top_logprobs"),
    *("temperature", "top_p", "top_k", "seed", "tools", "chat_template_kwargs"),
    *("response_format", "tool_choice", "parallel_tool_calls"),
}
_LABELS = {"user", "metadata", "store", "prompt_cache_key", "safety_identifier", "service_tier"}
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
}


@dataclass(frozen=True, slots=True)
class Options:
    max_tokens: int
    stop: tuple[str, ...]
    ignore_eos: bool
    logprobs: int | None
    sampler: Sampler


def read_options(request: Request, vocab_size: int) -> Options:
    given = request.options
    for name in sorted(given.keys() - _IMPLEMENTED - _LABELS):
        if name not in _NEUTRAL:
            raise InvalidRequest(f"a local model does not implement the option {name!r}")
        if given[name] != _NEUTRAL[name]:
            raise InvalidRequest(f"a local model implements {name!r} only as {_NEUTRAL[name]!r}")
    for name in ("tools", "chat_template_kwargs"):
        if request.prompt is not None and given.get(name):
            raise InvalidRequest(f"{name!r} needs the chat template, which generate does not use")
    if not isinstance(ignore_eos := given.get("ignore_eos", False), bool):
        raise InvalidRequest(f"ignore_eos must be True or False, not {ignore_eos!r:.80}")

    logprobs = given.get("logprobs", "top_logprobs" in given)
    if isinstance(logprobs, bool):  # as in chat completions, where top_logprobs gives the number
        logprobs = max(1, given.get("top_logprobs", 1)) if logprobs else None
    if logprobs is not None and check_count(logprobs, "logprobs", minimum=0) > vocab_size:
        raise InvalidRequest(
            f"logprobs must be at most {vocab_size}, the size of the vocabulary, not {logprobs}"
        )
    stop = given.get("stop", ())
    seed = digest(str(given["seed"]), ascii(request.draw)) if has_seed(given) else os.urandom(32)
    return Options(
        max_tokens=given.get("max_completion_tokens", given.get("max_tokens", DEFAULT_MAX_TOKENS)),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        ignore_eos=ignore_eos,
        logprobs=logprobs,
        sampler=Sampler(given["temperature"], given.get("top_p", 1), given.get("top_k", 0), seed),
    )
