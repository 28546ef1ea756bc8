"""Memo hits beside `diskcache`, and at scale: python -m benchmarks.memo"""

from __future__ import annotations

import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import diskcache

from benchmarks.timing import medians, peak_bytes, seconds
from continuum import BackendRegistry, Session
from continuum.backends import FunctionBackend
from continuum.stored import StoredReply, reply_key

ANSWER = "A reply of some length. " * 8


def open_session(path: Path) -> Session:
    backends = BackendRegistry()
    backends.register("fn", FunctionBackend(lambda request: ANSWER))
    return Session.open(path, backends=backends, model="fn:m")


def beside_diskcache(folder: Path) -> None:
    messages = [{"role": "user", "content": "two kilobytes ab" * 128}]
    memoised = diskcache.Cache(folder / "peer").memoize()(lambda messages, model: ANSWER)
    with open_session(folder / "small.db") as session:

        def with_history() -> float:
            hits = seconds(lambda: session.chat(messages), 5000)
            return (
                hits + seconds(lambda: session.save_cache_metadata(folder / "small.db")) / 5000
            ) * 1e6

        print("A hit on a 2 kB prompt")
        contenders = {
            "Session.chat, with writing its history": with_history,
            "diskcache.memoize": lambda: seconds(lambda: memoised(messages, model="m"), 5000) * 1e6,
        }
        ours, theirs = medians(contenders, "µs", rounds=9)
    print(f"  ratio {theirs / ours:.2f}")


def question(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Question {number}"}]


def fill(path: Path, start: int, end: int) -> None:
    """In bulk, with copies of one real entry; `look_up` checks that they are hits."""

    def copies(entry: StoredReply) -> Iterator[StoredReply]:
        for number in range(start, end):
            request = entry.request.replace(b"Question -1", b"Question %d" % number)
            yield entry._replace(key=reply_key(entry.model, "", None, request), request=request)

    with open_session(path) as session:
        key, memo = bytes.fromhex(session.chat(question(-1)).step.key), session.memo_table()
        memo.put_all(copies(memo.get(key)))


def look_up(path: Path, count: int) -> None:
    Session.open(":memory:").close()  # the imports are not the store's doing
    began = time.perf_counter()
    with open_session(path) as session:
        opening = time.perf_counter() - began
        steps = [
            session.chat(question(n)).step for n in random.Random(0).sample(range(count), 20_000)
        ]
    assert all(step.memo_hit for step in steps)
    median = statistics.median(step.seconds for step in steps)
    print(
        f"  {count:>9,} entries, {path.stat().st_size / 1e6:,.0f} MB: "
        f"opens in {opening * 1000:.0f} ms; "
        f"a hit from disk takes {median * 1e6:.0f} µs; "
        f"peak memory after 20,000 is {peak_bytes() / 1e6:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        beside_diskcache(Path(scratch))
        print("At scale, in a new process")
        for start, end in ((0, 100_000), (100_000, 1_000_000)):
            fill(Path(scratch, "large.db"), start, end)
            reader = multiprocessing.get_context("spawn").Process(
                target=look_up, args=(Path(scratch, "large.db"), end)
            )
            reader.start()
            reader.join()
