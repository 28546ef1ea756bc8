"""Recall and wrong answers of the semantic tier, through `Session`, beside a plain threshold.

python -m benchmarks.semantic_accuracy FILE_OR_FOLDER [--shuffles N] [--skip N]

Each .jsonl file holds pairs (`a`, `b`, `same`) or a stream (`text`, `label`).
"""

import argparse
import json
import random
import statistics
from pathlib import Path

from scipy.stats import binomtest

from continuum import BackendRegistry, Session
from continuum.backends import FunctionBackend
from continuum.cli.calibrate import rates, try_pairs
from continuum.cli.pairs import read_pairs
from continuum.tiers.semantic import SemanticCacheIndex, SentenceTransformerEmbeddings

PLAIN_THRESHOLD = 0.9


def measure_pairs(pairs):
    """Recall and false hits: ours, then the plain threshold's."""
    index = SemanticCacheIndex()
    results = try_pairs(pairs, index, SentenceTransformerEmbeddings())
    ours, plain = rates(results, index.threshold), rates(results, PLAIN_THRESHOLD)
    return ours["recall"], ours["false_hits"], plain["plain_recall"], plain["plain_false_hits"]


def with_interval(share, count):
    """With the exact (Clopper-Pearson) interval of 95%."""
    if share is None:
        return "-"
    low, high = binomtest(round(share * count), count).proportion_ci()
    return f"{share:.1%} of {count} ({low:.1%} to {high:.1%})"


def report_pairs(name, pairs):
    num_same = sum(pair.same for pair in pairs)
    shares = map(with_interval, measure_pairs(pairs), 2 * [num_same, len(pairs) - num_same])
    line = "{}: recall {}, false hits {}\n  plain threshold: recall {}, false hits {}"
    print(line.format(name, *shares))


def embedded(rows):
    """The default embedder's vectors, computed once for all runs over a stream."""
    texts = [row["text"] for row in rows]
    vectors = dict(zip(texts, SentenceTransformerEmbeddings().embed(texts), strict=True))
    return lambda texts: [vectors[text] for text in texts]


def measure_stream(rows, index, embedder):
    """From cold, with a backend that answers with the label: the shares served, and wrong."""
    backends, num_served, num_wrong = BackendRegistry(), 0, 0
    backends.register("router", FunctionBackend(lambda request: label))
    with Session("stream", backends) as session:
        session.set_semantic_cache(index)
        session.set_embedding_provider(embedder)
        for row in rows:
            label = str(row["label"])
            reply = session.chat([{"role": "user", "content": row["text"]}], model="router:labels")
            num_served += reply.step.semantic_hit
            num_wrong += reply.text != label
    return num_served / len(rows), num_wrong / len(rows)


def report_stream(name, rows, num_shuffles):
    embedder = embedded(rows)
    plain = SemanticCacheIndex(threshold=PLAIN_THRESHOLD, verifier=lambda stored, asked: True)
    for kind, index in (("consensus", SemanticCacheIndex(mode="consensus")), ("plain", plain)):
        served, wrong = measure_stream(rows, index, embedder)
        print(f"{name}, {kind}: {served:.1%} of requests served, {wrong:.2%} wrong")
    orders = (random.Random(seed).sample(rows, len(rows)) for seed in range(num_shuffles))
    runs = [measure_stream(o, SemanticCacheIndex(mode="consensus"), embedder) for o in orders]
    for what, shares in zip(("served", "wrong"), zip(*runs, strict=True), strict=False):
        spread = f"{min(shares):.2%} to {max(shares):.2%}"
        print(f"  {len(runs)} shuffles, {what}: median {statistics.median(shares):.2%}, {spread}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="leave out the first N pairs")
    parser.add_argument("--shuffles", type=int, default=0, help="more orders of each stream")
    arguments = parser.parse_args()
    given = arguments.path
    if not (paths := [given] if given.is_file() else sorted(given.glob("*.jsonl"))):
        parser.error(f"there is no .jsonl file at {given}")
    for path in paths:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        if "text" in rows[0]:
            report_stream(path.stem, rows, arguments.shuffles)
        else:
            report_pairs(path.stem, read_pairs(str(path))[arguments.skip :])


if __name__ == "__main__":
    main()
