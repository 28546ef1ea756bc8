"""What a log of requests could reuse, and what keeps it from reusing more. It needs no weights."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from continuum.backends.local.chat.prompts import Prompts
from continuum.backends.local.loading import ModelSource, find_source
from continuum.backends.local.models.architecture import read_architecture
from continuum.context.spec import pages_for
from continuum.errors import InvalidRequest
from continuum.keys import digest, one_spelling
from continuum.pipeline.call import make_call
from continuum.reporting.breakers import Breaker, find_breakers
from continuum.reporting.prefixes import LoggedRequest, PrefixTree
from continuum.reporting.simulation import replay_prompts

DEFAULT_BUDGETS = tuple(megabytes * 10**6 for megabytes in (64, 256, 1000, 2000, 8000))


@dataclass
class Analysis:
    requests: int = 0
    total_tokens: int = 0
    exact_repeats: int = 0
    ideal_prefix_tokens: int = 0
    """Over all requests, the longest prefix shared with an earlier prompt, less a last token."""
    ideal_prefix_reuse: float = 0.0
    ideal_tokens_saved: int = 0
    """The same, with exact repeats served whole."""
    by_memory: list[dict[str, Any]] = field(default_factory=list)
    breakers: list[Breaker] = field(default_factory=list)


def analyze(
    log: Sequence[LoggedRequest],
    model: str,
    budgets: Sequence[int] = DEFAULT_BUDGETS,
    on_request: Callable[[], object] = lambda: None,
) -> Analysis:
    if not model.startswith("hf:"):
        raise InvalidRequest(
            f"analyze needs a tokenizer, so the model must be 'hf:...', not {model!r}"
        )
    source = find_source(model.removeprefix("hf:"), needs_weights=False)
    page_bytes = _page_bytes(source)
    log = [([*map(_as_text, messages)], options) for messages, options in log]
    prompts = Prompts(source, vocab_size=2**31 - 1, context_tokens=2**31)

    def tokenise(request: LoggedRequest) -> array[int]:
        call = make_call("messages", request[0], {**request[1], "model": model}, "")
        return array("i", prompts.encode(call.request()).ids)

    result, seen, tree = Analysis(requests=len(log)), set(), PrefixTree()
    sequences, repeats = [], []
    for number, request in enumerate(log, start=1):
        call = make_call("messages", request[0], {**request[1], "model": model}, "")
        try:
            sequences.append(tokens := tokenise(request))
        except InvalidRequest as error:
            raise InvalidRequest(f"request {number}: {error}") from None
        key = digest(call.body, ascii(call.draw))
        repeats.append(
            key in seen and (not call.is_sampled or call.has_seed or call.draw is not None)
        )
        seen.add(key)
        shared = tree.add(tokens)
        result.total_tokens += len(tokens)
        result.ideal_prefix_tokens += shared
        result.ideal_tokens_saved += len(tokens) if repeats[-1] else shared
        on_request()
    result.exact_repeats = sum(repeats)
    result.ideal_prefix_reuse = result.ideal_prefix_tokens / result.total_tokens

    computed = [
        tokens for tokens, is_repeat in zip(sequences, repeats, strict=True) if not is_repeat
    ]
    most_pages = pages_for(result.total_tokens - result.ideal_prefix_tokens) + 2 * len(log)
    for budget in budgets if page_bytes else ():
        saved = result.ideal_tokens_saved
        if budget // page_bytes < most_pages:
            held = replay_prompts(computed, budget // page_bytes)
            saved = result.total_tokens - sum(
                max(1, len(t) - n) for t, n in zip(computed, held, strict=True)
            )
        result.by_memory.append(
            {"bytes": budget, "tokens_saved": saved, "reuse": saved / result.total_tokens}
        )
    result.breakers = find_breakers(log, sequences, tokenise)
    return result


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """Text parts are joined as the chat template joins them, so that breakers in them are found."""
    parts = message.get("content")
    if isinstance(parts, list) and all(part["type"] == "text" for part in parts):
        message = {**message, "content": "\n".join(part["text"] for part in parts)}
    spelled: dict[str, Any] = one_spelling(message)
    return spelled


def _page_bytes(source: ModelSource) -> int:
    """0 for a model that the local engine does not run: its tokenizer is still of use."""
    try:
        layers, layer_bytes, _, _ = read_architecture(source).state_shape
    except InvalidRequest:
        return 0
    return layers * layer_bytes
