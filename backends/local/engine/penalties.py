"""What a request adds to the logits, given the tokens so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from continuum.backends.local.engine.sampler import Logits


class Penalties(NamedTuple):
    frequency: float
    presence: float
    """These two are OpenAI's. They are subtracted, and count only the reply."""
    repetition: float
    """As in `transformers`. It scales, and counts the prompt too."""
    bias: Mapping[int, float]

    @property
    def is_neutral(self) -> bool:
        return self == (0, 0, 1, {})


class Penalizer:
    """For one reply. It hears only the tokens that were drawn, so drafts leave no trace in it."""

    def __init__(self, penalties: Penalties, prompt: Sequence[int]) -> None:
        self._penalties = penalties
        self._biased = np.fromiter(penalties.bias, np.intp)
        self._biases = np.fromiter(penalties.bias.values(), np.float32)
        self._in_prompt = np.unique(np.asarray(prompt, np.intp))
        self._counts = Counter[int]()

    def push(self, token: int) -> None:
        self._counts[token] += 1

    def apply(self, logits: Logits) -> Logits:
        """A copy."""
        frequency, presence, repetition, _ = self._penalties
        logits, drawn = logits.copy(), np.fromiter(self._counts, np.intp)
        logits[self._biased] += self._biases
        if repetition != 1:
            seen = np.concatenate([self._in_prompt, drawn])  # an id in both is still scaled once
            scores = logits[seen]
            logits[seen] = np.where(scores < 0, scores * repetition, scores / repetition)
        logits[drawn] -= np.fromiter(self._counts.values(), np.float32) * frequency + presence
        return logits
