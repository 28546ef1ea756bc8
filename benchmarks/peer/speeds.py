"""Prefill, decode and the first token, on random tokens and with no drafts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peer.llama_cpp import LlamaCpp, Server, flags
from benchmarks.peer.results import OURS, PEER, TRANSFORMERS, Figure
from benchmarks.timing import random_tokens, sample, seconds
from continuum import BackendRegistry, Session
from continuum.backends import LocalBackend

Generate = Callable[..., object]
"""(prompt, tokens of reply, the peer's slot)"""
NEW_TOKENS = 32


def prefill(num_tokens: int, generate: Generate) -> float:
    return num_tokens / seconds(lambda: generate(random_tokens(num_tokens), 1))


def decode(prefixes: list[list[int]], generate: Generate) -> float:
    """Tokens a second after the first: the time of a one-token reply is taken off."""

    def timed(count: int) -> float:
        prompts = [prefix + random_tokens(1) for prefix in prefixes]
        with ThreadPoolExecutor(len(prompts)) as pool:
            return seconds(lambda: list(pool.map(generate, prompts, [count] * 4, range(4))))

    timed(1)  # the prefixes are now cached, where there is a cache
    return len(prefixes) * NEW_TOKENS / (timed(NEW_TOKENS + 1) - timed(1))


def first_token(prefix: list[int], generate: Generate) -> float:
    generate(prefix + random_tokens(1), 1)
    return 1000 * seconds(lambda: generate(prefix + random_tokens(32), 1))


def measure(peer: LlamaCpp, rounds: int, wanted: str) -> Iterator[Figure]:
    """The figures whose titles match the regular expression `wanted`."""
    with ExitStack() as stack:
        backends = BackendRegistry()
        backends.register("hf", LocalBackend(draft=None))
        store, defaults = (
            peer.scratch / f"{peer.label}.db",
            {"model": peer.our_model, "ignore_eos": True},
        )
        session = stack.enter_context(Session.open(store, backends=backends, **defaults))

        def ours(prompt: list[int], count: int, slot: int = 0) -> None:
            session.generate(prompt, max_tokens=count)

        def figure(
            title: str, unit: str, run: Callable, contenders: dict[str, Generate]
        ) -> Iterator[Figure]:
            def settled(generate: Generate) -> float:
                result = run(generate)
                session.cache_stats()  # our writing must not slow whoever comes next
                os.sync()
                return result

            if re.search(wanted, title):
                print(title := f"{peer.label}, {title}")
                each = {name: partial(settled, generate) for name, generate in contenders.items()}
                count = rounds + 2 * ("decode" in title)  # short runs are the noisiest
                yield Figure(title, unit, sample(each, unit, count))

        singles = _servers(peer, stack, slots=1)
        caching = {OURS: ours} | {name: server.generate for name, server in singles.items()}
        # `generate` of transformers keeps no prefix, and batches no calls.
        everyone = caching | ({TRANSFORMERS: _transformers(peer)} if peer.weights == "F16" else {})
        for generate in everyone.values():
            generate(random_tokens(64), 4)
        yield from figure("prefill of 512", "tokens/s", partial(prefill, 512), everyone)
        yield from figure(
            "decode, short", "tokens/s", partial(decode, [random_tokens(32)]), everyone
        )
        yield from figure("prefill of 2,048", "tokens/s", partial(prefill, 2048), everyone)
        prefix = random_tokens(2048)
        yield from figure("decode at 2,048", "tokens/s", partial(decode, [prefix]), caching)
        yield from figure(
            "first token, 2,048 cached and 32 new", "ms", partial(first_token, prefix), caching
        )

        fours = _servers(peer, stack, slots=4)
        batching = {OURS: ours} | {name: server.generate for name, server in fours.items()}
        short = partial(decode, [random_tokens(32) for _ in range(4)])
        yield from figure("decode, four at once, short", "tokens/s", short, batching)
        if re.search(wanted, title := "decode, four at once at 2,048"):
            for server in fours.values():
                _fill_slots(prefix, server)
            # Ours would read one prefix once for all four, so it gets four of its own.
            others = [prefix, *(random_tokens(2048) for _ in range(3))]
            yield from figure(
                title,
                "tokens/s",
                lambda g: decode(others if g is ours else [prefix] * 4, g),
                batching,
            )


def _fill_slots(prefix: list[int], server: Server) -> None:
    """Each slot gets a copy of its own, which spares computing four."""
    server.generate(prefix + random_tokens(1), 1, 0)
    server.keep_slot("save", 0, "slot")
    for slot in range(1, 4):
        server.keep_slot("restore", slot, "slot")


def _servers(peer: LlamaCpp, stack: ExitStack, slots: int) -> dict[str, Server]:
    attempts = [flags(setting, slots, 2304) for setting in peer.flash_attention]
    return {f"{PEER}, {options}": stack.enter_context(peer.serve(options)) for options in attempts}


def _transformers(peer: LlamaCpp) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(peer.model, dtype=torch.float32)

    def generate(prompt: list[int], count: int, slot: int = 0) -> None:
        ids, limits = torch.tensor([prompt]), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    return generate
