"""Prefill, decode and the first token, on random tokens and with no drafts."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.peer.llama_cpp import LlamaCpp, flags
from benchmarks.peer.results import F16, OURS, Q8, TRANSFORMERS, Figure
from benchmarks.timing import random_tokens, sample, seconds
from continuum import BackendRegistry, Session
from continuum.backends import LocalBackend

Generate = Callable[[list[int], int], object]
NEW_TOKENS = 32


def prefill(num_tokens: int, generate: Generate) -> float:
    return num_tokens / seconds(lambda: generate(random_tokens(num_tokens), 1))


def decode(prefixes: list[list[int]], generate: Generate) -> float:
    """Tokens a second after the first: the time of a one-token reply is taken off."""

    def timed(count: int) -> float:
        prompts = [prefix + random_tokens(1) for prefix in prefixes]
        with ThreadPoolExecutor(len(prompts)) as pool:
            return seconds(lambda: list(pool.map(generate, prompts, [count] * len(prompts))))

    timed(1)  # the prefixes are now cached, where there is a cache
    return len(prefixes) * NEW_TOKENS / (timed(NEW_TOKENS + 1) - timed(1))


def first_token(prefix: list[int], generate: Generate) -> float:
    generate(prefix + random_tokens(1), 1)
    return 1000 * seconds(lambda: generate(prefix + random_tokens(32), 1))


def measure(peer: LlamaCpp, rounds: int, wanted: str, label: str = "") -> Iterator[Figure]:
    """The figures whose titles match the regular expression `wanted`."""
    with ExitStack() as stack:
        backends = BackendRegistry()
        backends.register("hf", LocalBackend(draft=None))
        store, model = peer.scratch / f"{peer.model.name}.db", f"hf:{peer.model}"
        session = stack.enter_context(Session.open(store, backends=backends, ignore_eos=True))
        everyone = {OURS: lambda ids, count: session.generate(ids, model=model, max_tokens=count)}
        everyone |= {TRANSFORMERS: _transformers(peer)} | _servers(peer, stack, slots=1)

        def figure(
            title: str, unit: str, run: Callable, names: Collection[str]
        ) -> Iterator[Figure]:
            def settled(generate: Generate) -> float:
                result = run(generate)
                session.cache_stats()  # our writing must not slow whoever comes next
                os.sync()
                return result

            if re.search(wanted, title):
                print(label + title)
                contenders = {name: partial(settled, everyone[name]) for name in names}
                yield Figure(label + title, unit, sample(contenders, unit, rounds))

        for generate in everyone.values():
            generate(random_tokens(64), 4)
        yield from figure("prefill of 512", "tokens/s", partial(prefill, 512), everyone)
        yield from figure(
            "decode, short", "tokens/s", partial(decode, [random_tokens(32)]), everyone
        )
        yield from figure("prefill of 2,048", "tokens/s", partial(prefill, 2048), everyone)
        # `generate` of transformers keeps no prefix, and batches no calls.
        caching, prefix = [name for name in everyone if name != TRANSFORMERS], random_tokens(2048)
        yield from figure("decode at 2,048", "tokens/s", partial(decode, [prefix]), caching)
        title = "first token, 2,048 cached and 32 new"
        yield from figure(title, "ms", partial(first_token, prefix), caching)
        everyone |= (batching := _servers(peer, stack, slots=4))
        four = partial(decode, [random_tokens(32) for _ in range(4)])
        yield from figure("decode, four at once", "tokens/s", four, [OURS, *batching])


def _servers(peer: LlamaCpp, stack: ExitStack, slots: int) -> dict[str, Generate]:
    attempts = [(name, flags(fa, slots, 4096)) for name in (F16, Q8) for fa in ("on", "off")]
    try:
        return {
            f"{name}, {options}": stack.enter_context(peer.serve(name.split()[1], options)).generate
            for name, options in attempts
        }
    except subprocess.CalledProcessError as error:
        print(f"llama.cpp's converter refuses {peer.model.name}: {error.stderr.decode()[-300:]}")
        return {}


def _transformers(peer: LlamaCpp) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(peer.model, dtype=torch.float32)

    def generate(prompt: list[int], count: int) -> None:
        ids, limits = torch.tensor([prompt]), {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    return generate
