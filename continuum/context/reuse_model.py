"""Learns from the traffic how likely an entry of each class is to be reused at each age."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable

NUM_AGES = 64
AGES_PER_OCTAVE = 2
EPOCH = 64  # start times are kept to this precision
REFIT_EVERY = 2048
HALF_LIFE = 200_000
PRIOR_HITS = 200.0
"""How many reuses it takes for a class's own record to outweigh that of all classes."""

_BOUNDS = [EPOCH * (2 ** (age / AGES_PER_OCTAVE) - 1) for age in range(NUM_AGES + 1)]


def _age_of(elapsed: float) -> int:
    return min(NUM_AGES - 1, int(AGES_PER_OCTAVE * math.log2(1 + max(0, elapsed) / EPOCH)))


class _Record:
    """Waits of one class. A wait begins at a use, and ends in a reuse or is abandoned."""

    def __init__(self) -> None:
        self.hits = [0.0] * NUM_AGES
        self.ended = [0.0] * NUM_AGES
        self.waiting: Counter[int] = Counter()  # by the epoch in which they began
        self.density: list[float] = []

    def end(self, began: int, now: int) -> int:
        epoch, age = began // EPOCH, _age_of(now - began)
        self.waiting[epoch] -= 1
        if not self.waiting[epoch]:
            del self.waiting[epoch]
        self.ended[age] += 1
        return age

    def exposure(self, now: int) -> list[float]:
        """How many waits lived through each age; one that stopped within it counts half."""
        stopped = list(self.ended)
        for epoch, count in self.waiting.items():
            stopped[_age_of(now - epoch * EPOCH)] += count
        exposure, older = [0.0] * NUM_AGES, 0.0
        for age in reversed(range(NUM_AGES)):
            exposure[age] = older + (stopped[age] + self.hits[age]) / 2
            older += stopped[age]
        return exposure


class ReuseModel:
    """A class's chance of reuse is that of all classes at that age, times a factor of its own."""

    def __init__(self) -> None:
        self._records: defaultdict[Hashable, _Record] = defaultdict(_Record)
        self._fitted_at = 0

    def begin(self, kind: Hashable, now: int) -> None:
        self._records[kind].waiting[now // EPOCH] += 1

    def reuse(self, kind: Hashable, began: int, now: int) -> None:
        record = self._records[kind]
        record.hits[record.end(began, now)] += 1

    def abandon(self, kind: Hashable, began: int, now: int) -> None:
        self._records[kind].end(began, now)

    def hit_density(self, kind: Hashable, began: int, now: int) -> float:
        """The reuses to expect for each unit of time that the entry is kept from now on."""
        if now - self._fitted_at >= REFIT_EVERY:
            self._fit(now)
        density = self._records[kind].density
        if not density:
            return 1 / (1 + now - began)
        place = AGES_PER_OCTAVE * math.log2(1 + (now - began) / EPOCH)
        age = min(int(place), NUM_AGES - 2)
        return density[age] + (density[age + 1] - density[age]) * min(1.0, place - age)

    def _fit(self, now: int) -> None:
        records = list(self._records.values())
        exposures = [record.exposure(now) for record in records]
        shared = [
            (sum(r.hits[age] for r in records) + 0.1) / (sum(e[age] for e in exposures) + 10)
            for age in range(NUM_AGES)
        ]
        decay = 0.5 ** ((now - self._fitted_at) / HALF_LIFE)
        for record, exposure in zip(records, exposures, strict=True):
            expected = sum(h * e for h, e in zip(shared, exposure, strict=True))
            factor = (sum(record.hits) + PRIOR_HITS) / (expected + PRIOR_HITS)
            record.density = _densities([1 - (1 - min(h, 0.99)) ** factor for h in shared])
            record.hits = [count * decay for count in record.hits]
            record.ended = [count * decay for count in record.ended]
        self._fitted_at = now


def _densities(hazards: list[float]) -> list[float]:
    """For each age, the hits for each unit of time under the best choice of when to give up."""
    densities = []
    for first in range(NUM_AGES):
        alive, hits, time, best = 1.0, 0.0, 0.0, 0.0
        for age in range(first, min(first + 12 * AGES_PER_OCTAVE, NUM_AGES)):
            hits += alive * hazards[age]
            time += alive * (1 - hazards[age] / 2) * (_BOUNDS[age + 1] - _BOUNDS[age])
            alive *= 1 - hazards[age]
            best = max(best, hits / time)
        densities.append(best)
    return densities
