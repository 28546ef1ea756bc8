"""The CPU time of a verified hit with each verifier, in turns in one process, by length.

python -m benchmarks.semantic_verify [--repeats 7]
"""

import argparse
import statistics
import time

from benchmarks.semantic_lookup import SCOPE, entry
from continuum import Reason
from continuum.tiers.question import Question
from continuum.tiers.semantic import (
    EntailmentVerifier,
    ParaphraseVerifier,
    SemanticCacheIndex,
    SentenceTransformerEmbeddings,
)

FILLER = """that the bank sent me last spring after the old one broke, and that I use for food, fuel
and rent when I travel for work, since the shops near the office take no cash and the branch in my
town has closed, while my sister keeps the spare one in a drawer at home with the letters, the keys
and the papers for the house, which we bought together when prices were low and the garden was still
a field of weeds, long before the new road came and brought the buses, the noise and the crowds that
now fill the square on market days"""
STARTS = "What is", "What's"
LENGTHS = (0, 9, 18, 44, 99)
"""Words of filler. With 18, the pair is about the longest that is read both ways."""


def hit_timer(verifier, embedder, filler):
    index = SemanticCacheIndex(verifier=verifier)
    stored, asked = (" ".join([start, "the way to lock my card", *filler]) for start in STARTS)
    index.learn(Question(SCOPE, f"{stored}?"), embedder, None, entry(0))

    def cpu_ms():
        began = time.process_time()
        outcome = index.lookup(Question(SCOPE, f"{asked}?"), embedder, lambda entry: None)
        assert outcome.reason is Reason.HIT, outcome.detail
        return 1000 * (time.process_time() - began)

    cpu_ms()  # loads the model
    return cpu_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    embedder = SentenceTransformerEmbeddings()
    for length in LENGTHS:
        filler = FILLER.split()[:length]
        verifiers = ParaphraseVerifier(0), EntailmentVerifier(min_entailment=0)  # the same work
        timers = [hit_timer(verifier, embedder, filler) for verifier in verifiers]
        turns = [[cpu_ms() for cpu_ms in timers] for _ in range(repeats)]
        fitted, plain = map(statistics.median, zip(*turns, strict=True))
        print(
            f"{8 + len(filler):>3} words: ParaphraseVerifier {fitted:.0f} ms, "
            f"EntailmentVerifier {plain:.0f} ms ({fitted / plain:.2f} times)"
        )


if __name__ == "__main__":
    main()
