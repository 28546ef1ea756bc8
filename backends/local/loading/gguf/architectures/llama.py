"""Llama, whose converter reorders the queries and keys, and Qwen2 and Qwen3, whose does not."""

from __future__ import annotations

from typing import Any

import numpy as np

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.layout import (
    HEAD_NORM_NAMES,
    NAMES,
    Layout,
    split_attention,
)
from continuum.backends.local.loading.gguf.tensors import Parts


def _settings(header: Header) -> dict[str, Any]:
    if header.get("{arch}.expert_count", int, 0):
        raise Malformed("is a 'llama' with experts, as Mixtral is, which is not supported")
    return {
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
    }


def unpair_heads(header: Header, config: Any, parts: Parts) -> None:
    """llama.cpp rotates a head's neighbouring elements, and `transformers` its two halves."""
    size = config.head_dim
    if size % 2 or header.size("{arch}.rope.dimension_count", size) != size:
        raise Malformed(f"does not rotate the whole of its heads of {size}")
    split_attention(header, config, parts)
    for name, heads in (("q", config.num_attention_heads), ("k", config.num_key_value_heads)):
        order = np.arange(heads * size).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
        for layer in range(config.num_hidden_layers):
            parts.reorder(f"blk.{layer}.attn_{name}.weight", order)


LLAMA = Layout("llama", settings=_settings, rearrange=unpair_heads)
QWEN2 = Layout("qwen2")
QWEN3 = Layout("qwen3", NAMES | HEAD_NORM_NAMES)
