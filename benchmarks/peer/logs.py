"""The first run of a log of requests, each contender in a new process with an empty cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.peer.llama_cpp import CONTEXT_TOKENS, LlamaCpp, flags
from benchmarks.peer.results import OURS, PEER, Figure
from benchmarks.timing import peak_bytes, random_tokens, seconds, show
from continuum import ContinuumWarning, Session
from continuum.backends.local.chat.prompts import Prompts
from continuum.backends.local.loading.folder import Folder
from continuum.pipeline.call import make_call
from continuum.reporting.logs import read_requests

REPLY_TOKENS = 16
_best: dict[Path, str] = {}


class Outcome(NamedTuple):
    seconds: float
    tokens_computed: int
    peak_bytes: int


def _replay(ask: Callable, requests: Sequence, in_flight: int) -> float:
    with ThreadPoolExecutor(in_flight) as pool:
        return seconds(lambda: list(pool.map(ask, requests)))


def _ours(log: Path, peer: LlamaCpp, in_flight: int) -> Outcome:
    """With default settings. Templates, tokenising, storing and `close` are all timed."""
    warnings.simplefilter("ignore", ContinuumWarning)
    limits = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "model": peer.our_model}
    with tempfile.TemporaryDirectory(dir=peer.scratch) as folder:
        session = Session.open(Path(folder, "store.db"))
        session.generate(random_tokens(64), **limits)
        session.reset_metrics()

        def ask(request: tuple) -> None:
            session.chat(request[0], **request[1] | limits)

        took = _replay(ask, read_requests(str(log)), in_flight) + seconds(session.close)
    return Outcome(took, session.metrics().total_tokens_processed, peak_bytes())


def _ours_apart(log: Path, peer: LlamaCpp, in_flight: int) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_ours, log, peer, in_flight).result()


def _theirs(prompts: list[list[int]], peer: LlamaCpp, in_flight: int, options: str) -> Outcome:
    """It is handed the token ids that ours makes for itself."""
    with peer.serve(options) as server:
        server.generate(random_tokens(64), REPLY_TOKENS)
        server.tokens_computed = 0
        took = _replay(lambda ids: server.generate(ids, REPLY_TOKENS), prompts, in_flight)
        return Outcome(took, server.tokens_computed, server.peak_bytes())


def _token_ids(log: Path, model: Path) -> list[list[int]]:
    prompts = Prompts(Folder(model), 2**31 - 1, CONTEXT_TOKENS)
    calls = [make_call("messages", m, o | {"model": "hf:"}, "") for m, o in read_requests(str(log))]
    with warnings.catch_warnings(action="ignore", category=ContinuumWarning):
        return [prompts.encode(call.request()).ids for call in calls]


def _attempt(figure: Figure, log: Path, peer: LlamaCpp, in_flight: int, name: str) -> None:
    contender, _, options = name.partition(", ")
    if contender == OURS:
        ran = _ours_apart(log, peer, in_flight)
    else:
        ran = _theirs(_token_ids(log, peer.model), peer, in_flight, options)
    os.sync()
    figure.samples.setdefault(name, []).append(ran.seconds)
    figure.notes[name] = f"{ran.tokens_computed:,} tokens, {ran.peak_bytes / 1e6:,.0f} MB"
    show(name, [ran.seconds], f"s, {figure.notes[name]}")


def measure(log: Path, peer: LlamaCpp, rounds: int, also_four: bool) -> Iterator[Figure]:
    """The peer's first runs of a log find its better `-fa`. All later ones take that."""
    single = Figure(f"{peer.label}, {log.stem} log", "s", {})
    print(single.title)
    attempt = partial(_attempt, single, log, peer, 1)
    tries = {f"{PEER}, {flags(setting, 1)}": setting for setting in peer.flash_attention}
    for name in (OURS, *([_best[log]] if log in _best else tries)):
        attempt(name)
    best = _best[log] = single.best(PEER)
    for name in [OURS, best] * (rounds - 1):
        attempt(name)
    yield single
    if not also_four:
        return

    # The peer may do best by keeping one slot, and letting the other requests wait.
    title = f"{single.title}, 4 in flight"
    four = Figure(title, "s", {best: single.samples[best]}, {best: single.notes[best]})
    print(four.title)
    for name in [OURS, f"{PEER}, {flags(tries[best], 4)}"] * rounds:
        _attempt(four, log, peer, 4, name)
    yield four
