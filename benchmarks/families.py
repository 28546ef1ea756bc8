"""Each family's decoding, on the kernels and through transformers: python -m benchmarks.families

Names of families may follow. Weights are seeded and in bf16, and no tokens are drafted.
"""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.timing import medians, random_tokens, seconds
from continuum import BackendRegistry, Session
from continuum.backends import LocalBackend

PROMPT, NEW_TOKENS = random_tokens(600), 24
SMALL = {
    "vocab_size": 50_000,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
GEMMA = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}
SHAPES: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 512},
    "ministral3": {},
    "gemma3_text": GEMMA | {"vocab_size": 262_144},  # Gemma 3 270M
    "gemma4_text": GEMMA
    | {"num_kv_shared_layers": 6, "final_logit_softcapping": 30.0}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 50_000},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    | {"num_hidden_layers": 12},
    "gpt_oss": {"num_local_experts": 16, "intermediate_size": 640, "num_hidden_layers": 12},
    "phi3": {},
}


def write(model_type: str, folder: str) -> float:
    """Returns its millions of parameters."""
    config = transformers.AutoConfig.for_model(model_type, **SMALL | SHAPES[model_type])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.bfloat16().save_pretrained(folder)
    return float(model.num_parameters() / 1e6)


def speed(session: Session) -> float:
    """Tokens a second after the first, once the prompt is cached."""
    generate = partial(session.generate, PROMPT)
    whole = seconds(lambda: generate(max_tokens=NEW_TOKENS + 1))
    return NEW_TOKENS / (whole - seconds(lambda: generate(max_tokens=1)))


def compare(model_type: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"{model_type}, {write(model_type, folder):.0f}M parameters")
        contenders = {}
        for kernels in ("cpu", "transformers"):
            backends = BackendRegistry()
            backends.register("hf", LocalBackend("cpu", kernels, draft=None))
            session = Session(backends=backends).using(model=f"hf:{folder}", ignore_eos=True)
            contenders[f"kernels={kernels}"] = partial(speed, session)
        ours, theirs = medians(contenders, "tokens/s", rounds=3)
        print(f"  ratio {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{torch.get_num_threads()} threads, after {len(PROMPT)} tokens")
    for name in sys.argv[1:] or SHAPES:
        compare(name)
