"""A shared store beside a SQLite file: python -m benchmarks.shared_store [--model hf:...]

It starts PostgreSQL and MinIO on loopback, as the tests do: with no network, and no fsync in
PostgreSQL. Add a round trip to a hit from the store, and five and a commit to a miss.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

import pytest

from continuum import Session
from tests.support.services import BUCKET, minio, postgres
from tests.support.sessions import ECHO, Echo, tokens, user

ROUNDS, PREFIX_TOKENS = 5, 2048


def milliseconds(call, *arguments, **options):
    began = time.perf_counter()
    reply = call(*arguments, **options)
    return (time.perf_counter() - began) * 1000, reply.step


def replies(store):
    backends = Echo(lambda _: "A reply of some length. " * 8).backends
    questions = [user(f"{n} " + "two kilobytes ab" * 128) for n in range(500)]
    with (
        Session.open(store, backends=backends, model=ECHO) as one,
        Session.open(store, backends=backends, model=ECHO) as other,
    ):
        for session, is_hit in ((one, False), (other, True), (other, True)):
            timed = [milliseconds(session.chat, question) for question in questions]
            assert all(step.memo_hit == is_hit for _, step in timed)
            yield median(taken for taken, _ in timed)


def first_token(store, model):
    """Computed, and then in a new session from the store."""
    options, numbers = {"model": model, "max_tokens": 1, "cache": "state"}, itertools.count()
    backends = Echo().backends

    def once():
        with Session.open(store, backends=backends) as session:
            session.generate([next(numbers)], **options)  # loads the weights, and connects
            return milliseconds(
                session.generate, [*tokens(PREFIX_TOKENS), next(numbers)], **options
            )

    (cold, _), *warm = [once() for _ in range(1 + ROUNDS)]
    assert all(step.prefix_hit_len == PREFIX_TOKENS for _, step in warm)
    return cold, median(taken for taken, _ in warm)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    print("| ms | a miss | a hit from the store | from memory | prefix computed | loaded |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        minio().configure(patch)
        stores = {
            "SQLite": Path(folder, "a.db"),
            "PostgreSQL and MinIO": f"{postgres().url()}?blobs=s3://{BUCKET}/benchmark",
        }
        for name, store in stores.items():
            cells = [f"{each:.2f}" for each in replies(store)]
            cells += [f"{each:,.0f}" for each in first_token(store, model)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
