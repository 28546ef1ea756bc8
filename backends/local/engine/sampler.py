"""From logits to a token. Noise depends only on the seed, the output position and the token id."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from continuum.errors import BackendError
from continuum.keys import digest

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Sampler:
    temperature: float
    top_p: float
    top_k: int
    seed: bytes
    min_p: float = 0

    def draw(self, logits: Logits, position: int) -> int:
        best = int(logits.argmax())  # the lowest of equal ids, or the first NaN
        if not np.isfinite(logits[best]):
            raise BackendError("the model's logits are not finite; its weights may be damaged")
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            scores = (logits.astype(np.float64) - logits[best]) / self.temperature
        ids = top_ids(logits, self.top_k) if self.top_k > 0 else np.arange(len(logits))
        if self.top_p < 1:
            ids = _nucleus(logits, ids, np.exp(scores), self.top_p)
        if self.min_p > 0:
            ids = ids[scores[ids] >= np.log(self.min_p)]
        key = int.from_bytes(digest(self.seed, str(position))[:8])
        return int(ids[(scores[ids] + _gumbel(key, ids)).argmax()])


def top_ids(logits: Logits, count: int) -> Ids:
    """The likeliest first; of equals, the lowest id first."""
    count = min(count, len(logits))
    if count == 0:
        return np.empty(0, np.intp)
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def _nucleus(logits: Logits, ids: Ids, weights: NDArray[np.float64], top_p: float) -> Ids:
    """The fewest of `ids` that hold `top_p` of their weight. It sorts no more than it must."""
    wanted, count = top_p * weights[ids].sum(), 64
    while True:
        head = top_ids(logits, min(count, len(ids)))
        needed = int(np.searchsorted(weights[head].cumsum(), wanted)) + 1
        if needed <= len(head) or len(head) == len(ids):
            return head[:needed]
        count *= 8


def _gumbel(key: int, ids: Ids) -> NDArray[np.float64]:
    """SplitMix64 at each id's place in the stream of `key`."""
    bits = np.uint64(key) + (ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return np.asarray(-np.log(-np.log(uniform)))
