"""The first run of a log of requests, each contender in a new process with an empty cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.peer.llama_cpp import CONTEXT_TOKENS, LlamaCpp, flags
from benchmarks.peer.results import F16, OURS, Q8, Figure
from benchmarks.timing import peak_bytes, random_tokens, seconds, show
from continuum import ContinuumWarning, Session
from continuum.backends.local.prompts import Prompts
from continuum.pipeline.call import make_call
from continuum.reporting.logs import read_requests

REPLY_TOKENS = 16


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
    limits = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "model": f"hf:{peer.model}"}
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


def _theirs(
    prompts: list[list[int]], peer: LlamaCpp, in_flight: int, weights: str, options: str
) -> Outcome:
    """It is handed the token ids that ours makes for itself."""
    with peer.serve(weights, options) as server:
        server.generate(random_tokens(64), REPLY_TOKENS)
        server.tokens_computed = 0
        took = _replay(lambda ids: server.generate(ids, REPLY_TOKENS), prompts, in_flight)
        return Outcome(took, server.tokens_computed, server.peak_bytes())


def _token_ids(log: Path, model: Path) -> list[list[int]]:
    prompts = Prompts(model, 2**31 - 1, CONTEXT_TOKENS)
    calls = [make_call("messages", m, o | {"model": "hf:"}, "") for m, o in read_requests(str(log))]
    with warnings.catch_warnings(action="ignore", category=ContinuumWarning):
        return [prompts.encode(call.request()).ids for call in calls]


def measure(
    log: Path, peer: LlamaCpp, in_flight: int, rounds: int, attentions: Sequence[str]
) -> Figure:
    """The first round finds the peer's best flags on F16; Q8_0 and later rounds take those."""
    title = f"{log.stem} log, {'one at a time' if in_flight == 1 else f'{in_flight} in flight'}"
    print(title)
    figure = Figure(title, "s", {})
    theirs = partial(_theirs, _token_ids(log, peer.model), peer, in_flight)

    def attempt(name: str) -> None:
        contender, _, options = name.partition(", ")
        is_ours = contender == OURS
        ran = (
            _ours_apart(log, peer, in_flight) if is_ours else theirs(contender.split()[1], options)
        )
        os.sync()
        figure.samples.setdefault(name, []).append(ran.seconds)
        figure.notes[name] = f"{ran.tokens_computed:,} tokens, {ran.peak_bytes / 1e6:,.0f} MB"
        show(name, [ran.seconds], f"s, {figure.notes[name]}")

    attempt(OURS)
    for flash_attention in attentions:
        attempt(f"{F16}, {flags(flash_attention, in_flight)}")
    best = figure.best(F16)
    attempt(best.replace(F16, Q8))
    for name in [OURS, best, best.replace(F16, Q8)] * (rounds - 1):
        attempt(name)
    return figure
