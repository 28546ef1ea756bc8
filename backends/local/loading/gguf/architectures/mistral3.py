"""Ministral 3 and Mistral Small 3. Earlier Mistrals are stored as Llama."""

from __future__ import annotations

from typing import Any

from continuum.backends.local.loading.gguf.architectures.llama import unpair_heads
from continuum.backends.local.loading.gguf.header import Header
from continuum.backends.local.loading.gguf.layout import NAMES, Layout, rope_parameters

_OLLAMAS_KEYS = {
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}


def _metadata(header: Header) -> dict[str, Any]:
    return {
        key: header.get(f"{{arch}}.{key}", float, header.get(f"{{arch}}.{other}", float, 0.0))
        for key, other in _OLLAMAS_KEYS.items()
    }


def _settings(header: Header) -> dict[str, Any]:
    rope = rope_parameters(header)
    if multiplier := header.get("{arch}.rope.scaling.yarn_log_multiplier", float):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if growth := header.get("{arch}.attention.temperature_scale", float):
        period = header.size("{arch}.rope.scaling.original_context_length", most=2**31 - 1)
        rope |= {"llama_4_scaling_beta": growth, "original_max_position_embeddings": period}
    return {"rope_parameters": rope}


MISTRAL3 = Layout("ministral3", NAMES, _settings, unpair_heads, _metadata)
