"""The time of a semantic lookup in a large store, against that of the embedding alone.

python -m benchmarks.semantic_lookup [--entries 10000 100000] [--queries 200]

All entries are in one scope, the worst case. Their vectors are random: the scan of a scope costs
the same whatever they are, and embedding that many texts would take longer than all the rest.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from continuum import Reason, Reply
from continuum.keys import digest
from continuum.store.rows.questions import QuestionRows, StoredQuestion
from continuum.store.store import Store
from continuum.stored import StoredReply
from continuum.tiers.question import Question
from continuum.tiers.semantic import SemanticCacheIndex, SentenceTransformerEmbeddings
from continuum.tiers.semantic.embeddings import unit_vectors
from continuum.tiers.semantic.search import pack

SCOPE = digest("benchmark")
STORED, PARAPHRASE = "How do I lock my card?", "How can I lock my card?"


def entry(number):
    reply = Reply(text="a reply of some length " * 10).to_json()
    return StoredReply(digest(str(number)), "", "model", str(number), time.time(), None, reply)


def fill(store, embedder, num_entries):
    SemanticCacheIndex(store=store).learn(Question(SCOPE, STORED), embedder, None, entry(0))
    rows, generator = QuestionRows(store, num_entries), np.random.default_rng(0)
    [real] = rows
    num_dimensions = embedder.embed([STORED]).shape[1]
    for start in range(1, num_entries, 1000):
        numbers = range(start, min(start + 1000, num_entries))
        vectors = unit_vectors(generator.normal(size=(len(numbers), num_dimensions)), len(numbers))
        pairs = zip(numbers, vectors, strict=True)
        rows.put(
            [StoredQuestion(real.scope, f"question {n}", pack(v), b"", entry(n)) for n, v in pairs]
        )


def milliseconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return 1000 * (time.perf_counter() - began)


def measure(path, embedder, num_entries, num_queries):
    with Store.open(path) as store:
        fill(store, embedder, num_entries)
    with Store.open(path) as store:
        index = SemanticCacheIndex(num_entries, store=store)
        assert index.size() == num_entries

        def look_up(text, expected):
            outcome = index.lookup(Question(SCOPE, text), embedder, lambda entry: None)
            assert outcome.reason is expected, outcome

        texts = [f"When does train {number} leave for the coast?" for number in range(num_queries)]
        first = milliseconds(look_up, texts[0], Reason.FIRST_SEEN)
        # In turns, so that a change in the machine's speed falls on both.
        turns = [
            (milliseconds(embedder.embed, [text]), milliseconds(look_up, text, Reason.FIRST_SEEN))
            for text in texts
        ]
        embedding, miss = map(statistics.median, zip(*turns, strict=True))
        hit = statistics.median(milliseconds(look_up, PARAPHRASE, Reason.HIT) for _ in range(11))
    print(
        f"{num_entries:>9,} entries: embedding {embedding:.1f} ms, miss {miss:.1f} ms "
        f"({miss / embedding:.2f} times), verified hit {hit:.0f} ms, first lookup {first:.0f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--entries", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--queries", type=int, default=200)
    arguments = parser.parse_args()
    for num_entries in arguments.entries:
        with tempfile.TemporaryDirectory() as folder:
            path, embedder = Path(folder) / "store.db", SentenceTransformerEmbeddings()
            measure(path, embedder, num_entries, arguments.queries)


if __name__ == "__main__":
    main()
