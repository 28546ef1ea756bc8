"""What reuse and drafts save and cost in the local engine: python -m benchmarks.engine"""

from __future__ import annotations

import itertools
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from benchmarks.timing import MODEL, Contenders, medians, peak_bytes, random_tokens, sample, seconds
from continuum import BackendRegistry, Reply, ReusePolicy, Session
from continuum.backends import LocalBackend
from continuum.backends.local.loading.folder import find_folder

TASKS = [
    "List the planets of the solar system in order, with a sentence on each",
    "Write a Python function that checks whether a number is prime",
    "Explain in a paragraph what a hash table is",
    "Write a short email that asks a supplier for a new delivery date",
    "Give five tips for sleeping better",
]
_numbers = itertools.count()


def registry(draft: str | None) -> BackendRegistry:
    backends = BackendRegistry()
    backends.register("hf", LocalBackend(draft=draft))
    Session("loads the weights", backends).generate([1], model=MODEL, max_tokens=1)
    return backends


def first_tokens(folder: Path, backends: BackendRegistry) -> None:
    def opened() -> Session:
        return Session.open(folder / "first.db", backends=backends, model=MODEL, max_tokens=1)

    def first_token_ms(session: Session, prompt: list[int], reused: int) -> float:
        session.cache_stats()  # waits for earlier writes
        step = session.generate(prompt).step
        assert reused <= step.prefix_hit_len < reused + 4
        return step.seconds * 1000

    def restarted(prompt: list[int], reused: int) -> float:
        with opened() as session:
            return first_token_ms(session, prompt, reused)

    with opened() as session:
        session.generate(prefix := random_tokens(2048))
        print("First token of 1,024 + 16")
        contenders = {
            "cold": lambda: first_token_ms(session, random_tokens(1040), 0),
            "1,024 cached": lambda: first_token_ms(
                session, prefix[:1024] + random_tokens(16), 1024
            ),
        }
        slow, fast = medians(contenders, "ms", rounds=3)
    print(f"  ratio {slow / fast:.1f}\nFirst token of 2,048 + 16 after a restart, weights loaded")
    contenders = {
        "recomputed": lambda: restarted(random_tokens(2064), 0),
        "2,048 read from the store": lambda: restarted(prefix + random_tokens(16), 2048),
    }
    slow, fast = medians(contenders, "ms", rounds=3)
    print(f"  ratio {slow / fast:.1f}")


def compare(contenders: Contenders, unit: str, rounds: int) -> None:
    """The median of each round's own ratio, which a drift in the machine's speed leaves alone."""
    first, second = sample(contenders, unit, rounds).values()
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    print(f"  ratio {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


def decode(session: Session, text: str, **options: object) -> tuple[float, Reply]:
    """Tokens a second after the first."""
    stream = session.stream([{"role": "user", "content": text}], model=MODEL, **options)
    times = [time.perf_counter() for _ in stream]
    return (len(stream.reply.tokens) - 1) / (times[-1] - times[0]), stream.reply


def drafts(drafting: BackendRegistry, plain: BackendRegistry) -> None:
    print("A step rerun with its full stop changed to an exclamation mark")
    for task in TASKS:
        speeds, replies = [], []
        for backends in (drafting, plain):
            tries = []
            for _ in range(3):
                session = Session("rerun", backends)
                if backends is drafting:
                    before = decode(session, f"{task}.", max_tokens=96)[1]
                speed, reply = decode(session, f"{task}!", max_tokens=96)
                tries.append(speed)
            speeds.append(statistics.median(tries))
            replies.append(reply.tokens)
        assert replies[0] == replies[1]
        same = SequenceMatcher(None, before.tokens, reply.tokens, autojunk=False).ratio()
        print(f"  {same:4.0%} the same: {speeds[0]:4.0f} and {speeds[1]:4.0f} tokens/s, ", end="")
        print(f"ratio {speeds[0] / speeds[1]:.2f}", flush=True)

    def near_random(session: Session, seeds: itertools.count) -> float:
        options = {"max_tokens": 24, "ignore_eos": True, "temperature": 3, "top_k": 200}
        return decode(session, TASKS[0], seed=next(seeds), **options)[0]

    print("Replies sampled almost at random, so that drafts fail")
    sessions = {"drafts": Session("on", drafting), "none": Session("off", plain)}
    contenders = {n: partial(near_random, s, itertools.count()) for n, s in sessions.items()}
    compare(contenders, "tokens/s", rounds=41)
    steps = sessions["drafts"].metrics().steps
    drafted, accepted = (
        sum(getattr(s, f"{n}_tokens") for s in steps) for n in ("drafted", "accepted")
    )
    print(f"  {accepted} of {drafted} drafted tokens accepted")


def overhead(folder: Path, backends: BackendRegistry) -> None:
    def run(policy: ReusePolicy) -> float:
        session = Session.open(folder / f"{next(_numbers)}.db", backends=backends, model=MODEL)
        session.set_policy(policy)

        def work() -> None:
            for _ in range(4):
                session.generate(random_tokens(192), max_tokens=16, ignore_eos=True)
            session.close()

        return 1000 * seconds(work)

    print("Four calls that reuse nothing, and close()")
    policies = {"always": ReusePolicy.always(), "never": ReusePolicy.never()}
    compare({name: partial(run, policy) for name, policy in policies.items()}, "ms", rounds=11)


def overflow(store: Path, budget: int) -> int:
    with Session.open(store, model=MODEL, memory=budget, max_tokens=8) as session:
        for _ in range(6):  # twice the budget
            session.generate(random_tokens(1536))
    return peak_bytes()


def memory(folder: Path, budget: int = 200 * 10**6) -> None:
    files = find_folder(MODEL.removeprefix("hf:"), offline=False).glob("*.safetensors")
    weights = sum(file.stat().st_size for file in files)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = pool.submit(overflow, folder / "memory.db", budget).result()
    print(
        f"Peak memory with the budget full\n  {peak / 1e6:.0f} MB: {weights / 1e6:.0f} of ", end=""
    )
    print(
        f"weights, a budget of {budget / 1e6:.0f}, and {(peak - weights - budget) / 1e6:.0f} more"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        default = registry("auto")
        first_tokens(Path(scratch), default)
        drafts(default, registry(None))
        overhead(Path(scratch), default)
        memory(Path(scratch))
