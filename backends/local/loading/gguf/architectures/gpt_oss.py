"""gpt-oss, under llama.cpp's names and Ollama's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.layout import (
    EXPERT_NAMES,
    NAMES,
    Layout,
    layer_types,
    split_attention,
)
from continuum.backends.local.loading.gguf.tensors import Parts

_NAMES = {
    **NAMES,
    **EXPERT_NAMES,
    "blk.#.attn_out": "model.layers.#.self_attn.o_proj",
    "blk.#.attn_sinks": "model.layers.#.self_attn.sinks",
    "blk.#.attn_sinks.weight": "model.layers.#.self_attn.sinks",
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_gate_inp": "model.layers.#.mlp.router",
}


def _metadata(header: Header) -> dict[str, Any]:
    """Older files do not say that their YaRN is that of the published models."""
    return {
        "rope.scaling.type": header.get("{arch}.rope.scaling.type", str, "yarn"),
        "rope.scaling.yarn_truncate": header.get("{arch}.rope.scaling.yarn_truncate", bool, False),
    }


def _settings(header: Header) -> dict[str, Any]:
    count, key = header.size("{arch}.expert_count", most=2**12), "{arch}.feed_forward_length"
    return {
        **layer_types(header, period=2),
        "num_local_experts": count,
        "num_experts_per_tok": header.size("{arch}.expert_used_count", most=count),
        "intermediate_size": header.size("{arch}.expert_feed_forward_length", 0)
        or header.size(key),
    }


def _rearrange(header: Header, config: Any, parts: Parts) -> None:
    split_attention(header, config, parts)
    count = config.num_local_experts
    for layer in range(config.num_hidden_layers):
        if f"blk.{layer}.ffn_gate_up_exps.bias" in parts:
            raise Malformed("has its experts' gates interleaved, as Ollama's first files did")
        parts.unstack(layer, count, config.intermediate_size, config.hidden_size)
        for stem in ("gate", "up", "down"):
            biases = parts[name := f"blk.{layer}.ffn_{stem}_exps.bias"].split(*[1] * count)
            del parts[name]
            for n, row in enumerate(biases):
                parts[f"blk.{layer}.ffn_{stem}.{n}.bias"] = replace(row, undo=lambda x: x.flatten())


GPT_OSS = Layout("gpt_oss", _NAMES, _settings, _rearrange, _metadata)
