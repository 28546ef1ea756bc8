"""Phi-3 and Phi-4. Their projections stay fused, and LongRoPE's factors are tensors."""

from __future__ import annotations

from typing import Any

from continuum.backends.local.loading.gguf.header import Header
from continuum.backends.local.loading.gguf.layout import NAMES, Layout, rope_parameters
from continuum.backends.local.loading.gguf.tensors import Parts

_NAMES = {
    **NAMES,
    "blk.#.attn_qkv": "model.layers.#.self_attn.qkv_proj",
    "blk.#.ffn_up": "model.layers.#.mlp.gate_up_proj",
}
_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def _settings(header: Header) -> dict[str, Any]:
    size = header.size("{arch}.embedding_length") // header.size("{arch}.attention.head_count")
    rotated = header.size("{arch}.rope.dimension_count", size, most=size)
    rope = rope_parameters(header) | {"partial_rotary_factor": rotated / size}
    settings = {"sliding_window": header.size("{arch}.attention.sliding_window", 0) or None}
    if header.tensors.keys() & _FACTORS.values():
        parts, limit = Parts.of(header), header.size("{arch}.rope.scaling.original_context_length")
        settings["original_max_position_embeddings"] = limit
        for key, name in _FACTORS.items():
            rope[key] = parts[name].check_rows(rotated // 2).read().float().flatten().tolist()
        rope |= {
            "rope_type": "longrope",
            "original_max_position_embeddings": limit,
            "factor": header.get("{arch}.context_length", int) / limit,
            "attention_factor": header.get("{arch}.rope.scaling.attn_factor", float, 1.0),
        }
    return settings | {"rope_parameters": rope}


def _rearrange(header: Header, config: Any, parts: Parts) -> None:
    for name in _FACTORS.values():
        parts.pop(name, None)


PHI3 = Layout("phi3", _NAMES, _settings, _rearrange, lambda header: {"rope.scaling.type": "none"})
