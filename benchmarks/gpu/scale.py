"""The sizes that are measured, and tiny ones for rehearsing in Triton's interpreter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scale:
    device: str
    dense: dict[str, Any]
    hybrid: dict[str, Any]
    short: int
    """Tokens of a short prompt, and the sequences of a full batch."""
    long: int
    longest: int
    new_tokens: int
    splits: tuple[int, ...]
    memory: str
    rounds: int
    past_cache_bytes: int
    """More than the GPU's caches hold."""
    square: int
    """The side of the product that measures the limit of arithmetic."""

    @property
    def is_real(self) -> bool:
        return self.device != "cpu"


_COMMON = {"bos_token_id": None, "eos_token_id": None, "max_position_embeddings": 32768}
QWEN3_8B = _COMMON | {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
}
QWEN3_5_08B = _COMMON | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
FULL = Scale(
    device="cuda",
    dense=QWEN3_8B,
    hybrid=QWEN3_5_08B,
    short=32,
    long=2048,
    longest=16384,
    new_tokens=64,
    splits=(1, 255, 257, 2047),
    memory="6GB",
    rounds=3,
    past_cache_bytes=256 << 20,
    square=8192,
)

_SMALL = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
_SMALL_GDN = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_hidden_layers": 2}
_SMALL_GDN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY = Scale(
    device="cpu",
    dense=QWEN3_8B | _SMALL,
    hybrid=QWEN3_5_08B
    | _SMALL
    | _SMALL_GDN
    | {"layer_types": ["linear_attention", "full_attention"]},
    short=2,
    long=4,
    longest=18,
    new_tokens=1,
    splits=(3,),
    memory="4MB",
    rounds=1,
    past_cache_bytes=64,
    square=16,
)
