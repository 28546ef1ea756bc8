"""Qwen3-MoE."""

from __future__ import annotations

from typing import Any

from continuum.backends.local.loading.gguf.header import Header
from continuum.backends.local.loading.gguf.layout import (
    EXPERT_NAMES,
    HEAD_NORM_NAMES,
    NAMES,
    Layout,
    num_layers,
    split_attention,
)
from continuum.backends.local.loading.gguf.tensors import Parts


def _settings(header: Header) -> dict[str, Any]:
    count, layers = header.size("{arch}.expert_count", most=2**12), range(num_layers(header))
    return {
        "num_experts": count,
        "num_experts_per_tok": header.size("{arch}.expert_used_count", most=count),
        "moe_intermediate_size": header.size("{arch}.expert_feed_forward_length"),
        "norm_topk_prob": header.get("{arch}.norm_top_k_prob", bool, True),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in header.tensors],
    }


def _rearrange(header: Header, config: Any, parts: Parts) -> None:
    split_attention(header, config, parts)
    for layer in range(config.num_hidden_layers):
        parts.unstack(layer, config.num_experts, config.moe_intermediate_size, config.hidden_size)


QWEN3_MOE = Layout("qwen3_moe", NAMES | HEAD_NORM_NAMES | EXPERT_NAMES, _settings, _rearrange)
