"""The cost of a grammar, the transformers runner and experts: python -m benchmarks.models"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import torch
import transformers
from pydantic import BaseModel, Field

from benchmarks.timing import MODEL, medians, random_tokens, seconds
from continuum import Session

NEW_TOKENS = 64
MESSAGES = [{"role": "user", "content": "Describe the rivers of Europe at length, in JSON."}]


class River(BaseModel):
    name: str = Field(max_length=30)
    sea: Literal["North", "Black", "Baltic", "Mediterranean"]
    length_km: int = Field(ge=1, le=7000)
    is_navigable: bool


class Rivers(BaseModel):
    """Mostly structure: a mask of few tokens, but a new one at every step."""

    rivers: list[River] = Field(min_length=20)


class Essay(BaseModel):
    """Mostly one counted string: nearly the whole vocabulary has to be checked."""

    text: str = Field(min_length=600, max_length=2000)


def constrained() -> None:
    session = Session().using(model=MODEL)

    def speed(num_sequences: int, **options: Any) -> float:
        """Whole calls on a cached prompt, so that compiling the grammar counts too."""

        def call(_: int) -> None:
            assert (
                len(session.chat(MESSAGES, max_tokens=NEW_TOKENS, **options).tokens) == NEW_TOKENS
            )

        with ThreadPoolExecutor(num_sequences) as pool:
            took = seconds(lambda: list(pool.map(call, range(num_sequences))))
        return num_sequences * NEW_TOKENS / took

    for num_sequences in (1, 4):
        print(f"{MODEL}, {num_sequences} at once")
        contenders = {
            "free": partial(speed, num_sequences, ignore_eos=True),
            "records": partial(speed, num_sequences, response_format=Rivers),
            "a long string": partial(speed, num_sequences, response_format=Essay),
        }
        free, *constrained = medians(contenders, "tokens/s", rounds=9)
        print("  slower by " + " and ".join(f"{1 - each / free:.1%}" for each in constrained))


def beside_transformers(title: str, name: str) -> None:
    """Tokens a second after the first, with 512 tokens of context."""
    session, prompt = Session().using(model=f"hf:{name}", ignore_eos=True), random_tokens(512)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def ours(count: int) -> None:
        session.generate(prompt, max_tokens=count)

    def theirs(count: int) -> None:
        ids, limits = torch.tensor([prompt]), {"min_new_tokens": count, "max_new_tokens": count}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    def speed(generate: Callable[[int], None]) -> float:
        return NEW_TOKENS / (
            seconds(lambda: generate(NEW_TOKENS + 1)) - seconds(lambda: generate(1))
        )

    print(title)
    contenders = {"Continuum": partial(speed, ours), "transformers, fp32": partial(speed, theirs)}
    own, other = medians(contenders, "tokens/s", rounds=3)
    print(f"  ratio {own / other:.2f}")


def write_experts(folder: str) -> None:
    sizes = {"hidden_size": 512, "num_hidden_layers": 8, "vocab_size": 40_000, "head_dim": 64}
    experts = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    heads = {"num_attention_heads": 8, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    torch.manual_seed(0)
    model = transformers.Qwen3NextForCausalLM(
        transformers.Qwen3NextConfig(**sizes, **experts, **heads)
    )
    model.bfloat16().save_pretrained(folder)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{torch.get_num_threads()} threads")
    constrained()
    beside_transformers("GPT-2 on the transformers runner", "openai-community/gpt2")
    with tempfile.TemporaryDirectory() as scratch:
        write_experts(scratch)
        beside_transformers("A seeded Qwen3-Next, 8 of 64 experts, on the kernels", scratch)
