"""What sharding costs on one machine: two ranks beside one process, on the same cores.

    python -m benchmarks.sharded

The model is seeded, of SmolLM2-135M's size but with heads that can be split. Stages run in turn,
so each may use every core; TP ranks run together, and get half.
"""

from __future__ import annotations

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.timing import medians, random_tokens, seconds
from continuum import Session
from continuum.backends import LocalBackend, ParallelBackend
from tests.support.groups import torchrun
from tests.support.sessions import registry

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "head_dim": 64}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 49152}


def main(model: str) -> None:
    cores = os.cpu_count() or 2
    groups = {
        "TP 2": ParallelBackend(tp=2, threads=cores // 2),
        "PP 2": ParallelBackend(pp=2, threads=cores),
    }
    if groups["TP 2"].rank:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(ParallelBackend.follow, groups.values()))
        return
    backends = {"one process": LocalBackend(threads=cores, draft=None), **groups}

    def speed(session: Session, prompt_tokens: int, reply_tokens: int) -> float:
        options = {"max_tokens": reply_tokens, "ignore_eos": True, "cache": "off"}
        work = partial(session.generate, random_tokens(prompt_tokens), model=model, **options)
        return max(prompt_tokens, reply_tokens) / seconds(work)

    sessions = {name: Session(name, registry(hf=backend)) for name, backend in backends.items()}
    for title, sizes in (("prefill of 512", (512, 1)), ("decode", (1, 32))):
        print(title)
        medians({name: partial(speed, s, *sizes) for name, s in sessions.items()}, "tokens/s", 3)


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(sys.argv[1])
    else:
        from tests.support.models import write_model

        with tempfile.TemporaryDirectory() as scratch:
            folder = write_model(f"{scratch}/model", "llama", dtype="bfloat16", **SHAPE)
            sys.exit(torchrun(2, "-m", "benchmarks.sharded", f"hf:{folder}").wait())
