"""Qwen3.5 and Qwen3-Next.

Converters add 1 to the norms, store -exp(A_log), and keep the head that guesses tokens as one more
block. Qwen3-Next's projections come apart as Qwen3.5 has them, so it is read as Qwen3.5.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.layout import (
    EXPERT_NAMES,
    HEAD_NORM_NAMES,
    NAMES,
    Layout,
    num_layers,
    rope_parameters,
)
from continuum.backends.local.loading.gguf.tensors import Order, Parts

_NAMES = {
    **NAMES,
    **HEAD_NORM_NAMES,
    **EXPERT_NAMES,
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.attn_qkv": "model.layers.#.linear_attn.in_proj_qkv",
    "blk.#.attn_gate": "model.layers.#.linear_attn.in_proj_z",
    "blk.#.ssm_alpha": "model.layers.#.linear_attn.in_proj_a",
    "blk.#.ssm_beta": "model.layers.#.linear_attn.in_proj_b",
    "blk.#.ssm_conv1d": "model.layers.#.linear_attn.conv1d",
    "blk.#.ssm_a": "model.layers.#.linear_attn.A_log",
    "blk.#.ssm_dt.bias": "model.layers.#.linear_attn.dt_bias",
    "blk.#.ssm_norm": "model.layers.#.linear_attn.norm",
    "blk.#.ssm_out": "model.layers.#.linear_attn.out_proj",
    "blk.#.ffn_gate_inp_shexp": "model.layers.#.mlp.shared_expert_gate",
    "blk.#.ffn_gate_shexp": "model.layers.#.mlp.shared_expert.gate_proj",
    "blk.#.ffn_up_shexp": "model.layers.#.mlp.shared_expert.up_proj",
    "blk.#.ffn_down_shexp": "model.layers.#.mlp.shared_expert.down_proj",
}
_NAMES |= {
    stored.replace("blk.#", "mtp"): name.replace("model.layers.#", "mtp.layers.0")
    for stored, name in _NAMES.items()
    if stored.startswith("blk.")
}
_NAMES |= {
    "mtp.nextn.eh_proj": "mtp.fc",
    "mtp.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "mtp.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "mtp.nextn.shared_head_norm": "mtp.norm",
}


def _settings(header: Header) -> dict[str, Any]:
    value_heads = header.size("{arch}.ssm.time_step_rank")
    head_size = header.size("{arch}.attention.key_length")
    rotated = header.size("{arch}.rope.dimension_count", most=head_size)
    settings = {
        "layer_types": [
            "linear_attention" if f"blk.{n}.ssm_a" in header.tensors else "full_attention"
            for n in range(num_layers(header))
        ],
        "linear_conv_kernel_dim": header.size("{arch}.ssm.conv_kernel"),
        "linear_num_key_heads": header.size("{arch}.ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": header.size("{arch}.ssm.state_size"),
        "linear_value_head_dim": header.size("{arch}.ssm.inner_size") // value_heads,
        "rope_parameters": rope_parameters(header) | {"partial_rotary_factor": rotated / head_size},
    }
    if count := header.size("{arch}.expert_count", 0, most=2**12):
        if not header.get("{arch}.norm_top_k_prob", bool, True):
            raise Malformed("does not scale its experts' weights to one, which is not supported")
        settings |= {
            "num_experts": count,
            "num_experts_per_tok": header.size("{arch}.expert_used_count", most=count),
            "moe_intermediate_size": header.size("{arch}.expert_feed_forward_length"),
            "shared_expert_intermediate_size": header.size(
                "{arch}.expert_shared_feed_forward_length"
            ),
        }
    return settings


def _rearrange(header: Header, config: Any, parts: Parts) -> None:
    head = config.num_hidden_layers
    # Ollama keeps the head under its first names, and does not run it.
    for name in [name for name in parts if name.startswith("mtp.")]:
        del parts[name]
    for layer, kind in enumerate([*config.layer_types, "head"]):
        if kind == "linear_attention":
            is_next = f"blk.{layer}.ssm_ba.weight" in parts  # Ollama may call it qwen35moe
            _separate_projections(config, parts, layer)
            _unfold_delta_net(config, parts, f"blk.{layer}")
            if header.get("{arch}.ssm.v_head_reordered", bool, not is_next):
                _group_value_heads(config, parts, f"blk.{layer}")
        else:
            keys = config.num_key_value_heads * config.head_dim
            queries = 2 * config.num_attention_heads * config.head_dim
            parts.split(layer, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
            if kind != "head":
                parts[f"blk.{layer}.attn_q.weight"].check_rows(queries)
                parts[f"blk.{layer}.attn_k.weight"].check_rows(keys)
        if count := getattr(config, "num_experts", 0):
            parts.unstack(layer, count, config.moe_intermediate_size, config.hidden_size)
    # Later heads guess further ahead, and the first one's embeddings are the model's.
    later = (f"blk.{n}." for n in range(head + 1, header.size("{arch}.block_count")))
    unused = (*later, f"blk.{head}.nextn.embed_tokens.", f"blk.{head}.nextn.shared_head_head.")
    for name in list(parts):
        if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
            parts.unfold(name, lambda weight: weight - 1)
        elif name.endswith("ffn_gate_inp_shexp.weight"):
            parts.unfold(name, lambda weight: weight.reshape(1, -1))
        if name.startswith(unused):
            del parts[name]
        elif name.startswith(f"blk.{head}."):
            parts[name.replace(f"blk.{head}.", "mtp.")] = parts.pop(name)


def _separate_projections(config: Any, parts: Parts, layer: int) -> None:
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
    if heads % key_heads:
        raise Malformed("has value heads that do not divide evenly among its key heads")
    # In Qwen3-Next, these hold a piece of each part for one key head, then for the next.
    interleaved = {
        "ssm_in": ("attn_qkv_gate", [keys, keys, values, values]),
        "ssm_ba": ("ssm_beta_alpha", [heads, heads]),
    }
    for stored, (joined, sizes) in interleaved.items():
        if whole := parts.pop(f"blk.{layer}.{stored}.weight", None):
            rows = np.arange(len(whole.check_rows(sum(sizes)).rows)).reshape(key_heads, -1)
            pieces = np.split(rows, np.cumsum(sizes[:-1]) // key_heads, axis=1)
            parts[f"blk.{layer}.{joined}.weight"] = whole.pick(np.concatenate(pieces, axis=None))
    parts.split(layer, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
    parts.split(layer, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    parts[f"blk.{layer}.attn_qkv.weight"].check_rows(2 * keys + values)


def _unfold_delta_net(config: Any, parts: Parts, block: str) -> None:
    if bias := parts.pop(f"{block}.ssm_dt", None):  # Ollama's name
        parts[f"{block}.ssm_dt.bias"] = bias
    parts.unfold(f"{block}.ssm_a", lambda decay: (-decay).double().log().float())
    parts.unfold(f"{block}.ssm_conv1d.weight", lambda taps: taps.unsqueeze(1))
    if (
        taps := parts[f"{block}.ssm_conv1d.weight"].info.shape[-1]
    ) != config.linear_conv_kernel_dim:
        raise Malformed(f"has {taps} taps in {block}.ssm_conv1d.weight, against its metadata")


def _group_value_heads(config: Any, parts: Parts, block: str) -> None:
    """The file has each key head's first value head, then each one's second, and so on."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    if key_heads == heads:
        return

    def grouped(size: int) -> Order:
        return np.arange(heads * size).reshape(-1, key_heads, size).swapaxes(0, 1).ravel()

    values, first = (
        grouped(config.linear_value_head_dim),
        2 * key_heads * config.linear_key_head_dim,
    )
    for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        parts.reorder(f"{block}.{name}", np.concatenate([np.arange(first), first + values]))
    parts.reorder(f"{block}.attn_gate.weight", values)
    for name in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
        parts.reorder(f"{block}.{name}", grouped(1))
    out = parts[f"{block}.ssm_out.weight"]
    if out.info.shape[1:] != values.shape:
        raise Malformed(f"has {out.info.name} in the shape {out.info.shape}, against its metadata")
    parts[f"{block}.ssm_out.weight"] = replace(out, input_order=np.argsort(values))


DENSE = Layout("qwen3_5_text", _NAMES, _settings, _rearrange)
EXPERTS = DENSE._replace(model_type="qwen3_5_moe_text")
