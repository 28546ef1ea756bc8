"""The local engine through `Session`, beside `transformers`: python -m benchmarks.engine"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.timing import MODEL, medians, random_tokens, seconds
from continuum import BackendRegistry, Session

NEW_TOKENS = 64
Generate = Callable[[list[int], int], object]


def decode_speed(generate: Generate, num_sequences: int = 1) -> float:
    """Tokens a second after the first: the time of a one-token reply is taken off."""

    def timed(count: int) -> float:
        prompts = [random_tokens(32) for _ in range(num_sequences)]
        with ThreadPoolExecutor(num_sequences) as pool:
            return seconds(lambda: list(pool.map(generate, prompts, [count] * num_sequences)))

    return num_sequences * NEW_TOKENS / (timed(NEW_TOKENS + 1) - timed(1))


def main(folder: Path) -> None:
    backends = BackendRegistry()
    session = Session.open(folder / "bench.db", backends=backends, model=MODEL, ignore_eos=True)
    peer = AutoModelForCausalLM.from_pretrained(MODEL.removeprefix("hf:"), dtype=torch.float32)

    def ours(prompt: list[int], count: int) -> None:
        session.generate(prompt, max_tokens=count)

    def theirs(prompt: list[int], count: int) -> None:
        ids = torch.tensor([prompt])
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    def first_token_ms(asked: Session, prompt: list[int], reused: int | None) -> float:
        asked.cache_stats()  # waits for earlier writes
        step = asked.generate(prompt, max_tokens=1).step
        assert step.prefix_hit_len == reused if reused else step.prefix_hit_len < 4
        return step.seconds * 1000

    print(f"{MODEL}, {torch.get_num_threads()} threads\nDecode")
    contenders = {
        "Continuum": lambda: decode_speed(ours),
        "transformers, fp32": lambda: decode_speed(theirs),
        "Continuum, four at once": lambda: decode_speed(ours, 4),
    }
    fast, slow, _ = medians(contenders, "tokens/s")
    print(f"  ratio {fast / slow:.1f}\nPrefill of 512 tokens")
    prefill = {"Continuum": ours, "transformers, fp32": theirs}
    fast, slow = medians(
        {
            n: lambda g=g: 512 / seconds(lambda: g(random_tokens(512), 1))
            for n, g in prefill.items()
        },
        "tokens/s",
    )
    print(f"  ratio {fast / slow:.1f}\nFirst token of 1,024 + 16")
    ours(prefix := random_tokens(1024), 1)
    contenders = {
        "cold": lambda: first_token_ms(session, random_tokens(1040), None),
        "1,024 cached": lambda: first_token_ms(session, prefix + random_tokens(16), 1024),
    }
    slow, fast = medians(contenders, "ms")
    print(f"  ratio {slow / fast:.1f}\nFirst token of 2,048 + 16, weights loaded")
    ours(prefix := random_tokens(2048), 1)
    session.close()

    def after_restart(prompt: list[int], reused: int | None) -> float:
        with Session.open(folder / "bench.db", backends=backends, model=MODEL) as restarted:
            return first_token_ms(restarted, prompt, reused)

    contenders = {
        "recomputed": lambda: after_restart(random_tokens(2064), None),
        "2,048 read from the store": lambda: after_restart(prefix + random_tokens(16), 2048),
    }
    slow, fast = medians(contenders, "ms")
    print(f"  ratio {slow / fast:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
