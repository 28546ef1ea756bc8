"""How much of each log is reused, by a dense model and by a hybrid under each checkpoint policy.

    python -m benchmarks.reuse LOG...

Reuse depends on tokens alone, so both are small seeded models with SmolLM2's tokenizer and
template. The hybrid's state has the proportions of Qwen3.5-0.8B's, and so has its budget.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.timing import MODEL
from continuum import BackendRegistry, ContinuumWarning, KVCacheIndex, Session
from continuum.backends import LocalBackend
from continuum.reporting.logs import read_requests
from tests.support.models import write_model

# A token takes 256 bytes, and a checkpoint as much as 800 tokens. 2 GB is about 100 checkpoints.
HYBRID = {
    "num_key_value_heads": 1,
    "num_attention_heads": 2,
    "head_dim": 32,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MEMORY = "21MB"


def reused(log: str, model: str, policy: str = "planned", memory: str = "2GB") -> tuple[int, int]:
    backends = BackendRegistry()
    backends.register("hf", LocalBackend(gdn_policy=policy))
    session = Session("bench", backends, external_cache=KVCacheIndex(memory=memory))
    for messages, options in read_requests(log):
        session.chat(messages, model=model, **{**options, "max_tokens": 16})
    metrics = session.metrics()
    return metrics.total_tokens_saved, metrics.total_tokens_saved + metrics.total_tokens_processed


def main(folder: Path, logs: list[str]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL.removeprefix("hf:"))
    shared = {"tokenizer": tokenizer, "vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    dense = f"hf:{write_model(folder / 'dense', 'llama', **shared)}"
    hybrid = f"hf:{write_model(folder / 'hybrid', 'qwen3_5', **shared, **HYBRID)}"
    print("| log | dense, of all tokens | `planned` | `admission64` | `fine32` |")
    print("|---|---|---|---|---|")
    for log in logs:
        best, total = reused(log, dense)
        shares = (
            reused(log, hybrid, policy, MEMORY)[0] / best
            for policy in ("planned", "admission64", "fine32")
        )
        print(
            f"| {Path(log).stem} | {best / total:.1%} |",
            " | ".join(f"{s:.1%}" for s in shares),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ContinuumWarning)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
