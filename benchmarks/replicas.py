"""What two Ray replicas reuse of a log, beside one engine and round-robin, and when one is killed.

    python -m benchmarks.replicas LOG...

Reuse depends on tokens alone, so the model is a small seeded one with SmolLM2's tokenizer. Up to
`at once` requests run together, but a conversation's turn waits for the one before.
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.timing import MODEL
from continuum import Backend, BackendRegistry, ContinuumWarning, Reply, Session
from continuum.backends import LocalBackend, ReplicaBackend
from continuum.reporting.logs import read_requests
from tests.support.models import write_model


def replay(
    log: str, model: str, backend: Backend, at_once: int, halfway: Callable[[], object] = tuple
) -> list[Reply]:
    backends = BackendRegistry()
    backends.register("hf", backend)
    session, requests = Session("bench", backends), list(read_requests(log))
    calls: list[Future[Reply]] = []

    def call(number: int) -> Reply:
        messages, options = requests[number]
        for (earlier, _), reply in zip(requests[:number], calls, strict=False):
            if messages[: len(earlier)] == earlier:
                reply.result()
        if number == len(requests) // 2:
            threading.Thread(target=halfway, daemon=True).start()
        return session.chat(messages, model=model, **{**options, "max_tokens": 16})

    with ThreadPoolExecutor(at_once) as threads:
        for number in range(len(requests)):
            calls.append(threads.submit(call, number))
    session.cache().clear()
    return [call.result() for call in calls]


def saved(replies: list[Reply]) -> int:
    return sum(reply.step.tokens_saved for reply in replies)


def main(folder: Path, logs: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL.removeprefix("hf:"))
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    model = f"hf:{write_model(folder, 'llama', tokenizer=tokenizer, **sizes)}"
    print("| log | at once | one engine, of all tokens | by prefix (calls) | round-robin (calls) |")
    print("|---|---|---|---|---|")
    with ReplicaBackend(2) as replicas:
        replicas.start()
        for log in logs:
            for at_once in (1, 16):
                alone = replay(log, model, LocalBackend(), at_once)
                total = sum(reply.step.total_tokens for reply in alone)
                cells = [Path(log).stem, str(at_once), f"{saved(alone) / total:.1%}"]
                for replicas.routing in ("prefix", "round_robin"):
                    before = replicas.stats()
                    share = saved(replay(log, model, replicas, at_once)) / saved(alone)
                    a, b = (
                        n.served - o.served for n, o in zip(replicas.stats(), before, strict=True)
                    )
                    cells.append(f"{share:.1%} ({a} + {b})")
                print("|", " | ".join(cells), "|", flush=True)

        killed = []

        def kill() -> None:
            while not (busiest := max(replicas.stats(), key=lambda r: r.running)).running:
                time.sleep(0.001)
            assert busiest.pid
            os.kill(busiest.pid, signal.SIGKILL)
            killed.append(busiest.running)

        replicas.routing = "prefix"
        alone = replay(logs[0], model, LocalBackend(), 16)
        replies = replay(logs[0], model, replicas, 16, kill)
        same = sum(a.tokens == b.tokens for a, b in zip(alone, replies, strict=True))
        print(f"\nKilled a replica halfway through {logs[0]}, with {killed[0]} calls running:")
        print(f"{same} of {len(alone)} replies came, equal to one engine's", end=", ")
        print(f"with {saved(replies) / saved(alone):.1%} of its reuse")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ContinuumWarning)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
