"""Medians of interleaved runs, so that a slow minute hurts all contenders alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_generator = random.Random(0)


def random_tokens(count: int) -> list[int]:
    return [_generator.randrange(100, 40000) for _ in range(count)]


def seconds(work: Callable[[], object], times: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - began) / times


def medians(
    contenders: Mapping[str, Callable[[], float]], unit: str, rounds: int = 5
) -> list[float]:
    """Each contender measures once and returns its figure. The first round only warms up."""
    figures = [[measure() for measure in contenders.values()] for _ in range(rounds + 1)][1:]
    results = []
    for name, own in zip(contenders, zip(*figures, strict=True), strict=True):
        results.append(statistics.median(own))
        print(
            f"  {name:44} {results[-1]:9.1f} {unit} ({min(own):.1f} to {max(own):.1f})", flush=True
        )
    return results
