"""Log-probabilities: of the model's own distribution, before any bias, penalty or temperature."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLTokenizer

from continuum.backends.local.engine.sampler import Logits, top_ids
from continuum.errors import InvalidRequest, describe

_LEAST = -1e30  # JSON has no -inf


def logprobs_of(logits: Logits, token: int, count: int) -> tuple[float, dict[int, float]]:
    """That of the token, and those of the likeliest."""
    shifted = logits.astype(np.float64) - logits.max()
    ids = top_ids(logits, count).tolist()
    own, *top = np.maximum(shifted[[token, *ids]] - np.log(np.exp(shifted).sum()), _LEAST).tolist()
    return own, dict(zip(ids, top, strict=True))


class Spellings:
    """Each token's own bytes, which may be part of a character."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        try:
            return LLTokenizer(self._tokenizer.to_str(), size)
        except ValueError as error:
            raise InvalidRequest(
                f"logprobs cannot be spelled with this model's tokenizer: {describe(error)}"
            ) from error

    def load(self) -> Spellings | None:
        """On the caller's thread, since it takes a while. None if there is no tokenizer."""
        return self if self._tokenizer and self._vocabulary else None

    def entry(self, token: int, logprob: float, top: Mapping[int, float]) -> dict[str, Any]:
        """An item of OpenAI's `logprobs.content`."""
        likeliest = [self._scored(*each) for each in top.items()]
        return self._scored(token, logprob) | {"top_logprobs": likeliest}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = self._vocabulary.decode_bytes([token]) or b"\xff"  # the library's own marker
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": [*spelled]}
