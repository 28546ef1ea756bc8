"""Gemma 3, whose converter adds 1 to the norms, and Gemma 4, whose does not."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.layout import (
    HEAD_NORM_NAMES,
    NAMES,
    Layout,
    layer_types,
    num_layers,
    rope_parameters,
    split_attention,
)
from continuum.backends.local.loading.gguf.tensors import Part, Parts

_NAMES = {
    **NAMES,
    **HEAD_NORM_NAMES,
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "model.layers.#.post_feedforward_layernorm",
}
_GEMMA4_NAMES = {
    **_NAMES,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "blk.#.inp_gate": "model.layers.#.per_layer_input_gate",
    "blk.#.proj": "model.layers.#.per_layer_projection",
    "blk.#.post_norm": "model.layers.#.post_per_layer_input_norm",
    "blk.#.layer_output_scale.weight": "model.layers.#.layer_scalar",
    "blk.#.pre_ffw_norm_2": "model.layers.#.pre_feedforward_layernorm_2",
    "blk.#.post_ffw_norm_1": "model.layers.#.post_feedforward_layernorm_1",
    "blk.#.post_ffw_norm_2": "model.layers.#.post_feedforward_layernorm_2",
    "blk.#.ffn_gate_inp": "model.layers.#.router.proj",
    "blk.#.ffn_gate_inp.scale": "model.layers.#.router.scale",
    "blk.#.ffn_down_exps.scale": "model.layers.#.router.per_expert_scale",
    "blk.#.ffn_gate_inp.per_expert_scale": "model.layers.#.router.per_expert_scale",  # Ollama's
    **{f"blk.#.ffn_{p}.#": f"model.layers.#.experts.#.{p}_proj" for p in ("gate", "up", "down")},
}
_LAYERS_OF_27B = 62


def _settings(header: Header) -> dict[str, Any]:
    if not header.get("{arch}.attention.causal", bool, True):
        raise Malformed("has bidirectional attention, and so generates no text")
    local = {
        "rope_type": "default",
        "rope_theta": header.get("{arch}.rope.freq_base_swa", float, 1e4),
    }
    return {
        **layer_types(header, period=6),
        "rope_parameters": {"full_attention": rope_parameters(header), "sliding_attention": local},
        "final_logit_softcapping": header.get("{arch}.final_logit_softcapping", float, 0.0) or None,
    }


def _gemma3_metadata(header: Header) -> dict[str, Any]:
    """Ollama's files leave some out, and have other names for some."""
    is_ollamas = any(name.startswith("v.") for name in header.tensors)
    is_stretched = is_ollamas and header.get("{arch}.context_length", int) >= 131072
    defaults = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": header.get("{arch}.rope.global.freq_base", float, 1e6),
        "rope.freq_base_swa": header.get("{arch}.rope.local.freq_base", float, 1e4),
        "rope.scaling.factor": 8.0 if is_stretched else 1.0,
    }
    return {key: header.get(f"{{arch}}.{key}", float, value) for key, value in defaults.items()}


def _gemma3_settings(header: Header) -> dict[str, Any]:
    """No file has the scale of the scores. As in llama.cpp, only the 27B's is not the usual one."""
    width = header.size("{arch}.embedding_length") // header.size("{arch}.attention.head_count")
    is_27b = num_layers(header) == _LAYERS_OF_27B
    scalar = width if is_27b else header.size("{arch}.attention.key_length", width)
    return _settings(header) | {"query_pre_attn_scalar": scalar}


def _rearrange_gemma3(header: Header, config: Any, parts: Parts) -> None:
    split_attention(header, config, parts)
    for name in [name for name in parts if name.endswith("norm.weight")]:
        parts.unfold(name, lambda weight: weight - 1)


def _for_each_layer(header: Header, key: str) -> list[int]:
    """Some sizes are a list only if the layers differ."""
    name, count = f"{header.architecture}.{key}", num_layers(header)
    if not isinstance(header.metadata.get(name), list):
        return [header.size(name)] * count
    if len(sizes := header.items(name, int)) != count or not all(0 < n <= 2**20 for n in sizes):
        raise Malformed(f"has {sizes!r:.60} for {name}, which must be {count} sizes")
    return sizes


def _gemma4_metadata(header: Header) -> dict[str, Any]:
    """The first layer's sizes, and beside them the last one's, which has full attention."""
    keys = ("attention.head_count_kv", "feed_forward_length")
    sizes = {key: _for_each_layer(header, key) for key in keys}
    return {key: each[0] for key, each in sizes.items()} | {
        f"{key}_last": each[-1] for key, each in sizes.items()
    }


def _gemma4_settings(header: Header) -> dict[str, Any]:
    settings, layers = _settings(header), num_layers(header)
    if settings["layer_types"][-1] != "full_attention":
        raise Malformed("has a sliding window in its last layer, which is not supported")
    full = f"blk.{settings['layer_types'].index('full_attention')}"
    heads = {
        "head_dim": header.size("{arch}.attention.key_length"),
        "num_key_value_heads": header.size("{arch}.attention.head_count_kv_last"),
    }
    widths = [header.size(f"{{arch}}.feed_forward_length{which}") for which in ("", "_last")]
    if "rope_freqs.weight" not in header.tensors:  # its divisors stop what is not rotated
        share = header.size("{arch}.rope.dimension_count") / heads["head_dim"]
        partly = {"rope_type": "proportional", "partial_rotary_factor": share}
        settings["rope_parameters"]["full_attention"] |= partly
    embeddings = header.tensors.get("per_layer_token_embd.weight")
    settings |= {
        "head_dim": header.size("{arch}.attention.key_length_swa"),
        "per_layer_config": {
            n: heads for n, kind in enumerate(settings["layer_types"]) if kind == "full_attention"
        },
        "attention_k_eq_v": not {f"{full}.attn_v.weight", f"{full}.attn_qkv.weight"}
        & header.tensors.keys(),
        "num_kv_shared_layers": header.size("{arch}.attention.shared_kv_layers", 0, layers - 1),
        "use_double_wide_mlp": widths[0] != widths[1],
        "hidden_size_per_layer_input": header.size("{arch}.embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": (embeddings or header.tensors["token_embd.weight"]).shape[0],
    }
    if count := header.size("{arch}.expert_count", 0, most=2**12):
        settings |= {
            "enable_moe_block": True,
            "num_experts": count,
            "top_k_experts": header.size("{arch}.expert_used_count", most=count),
            "moe_intermediate_size": header.size("{arch}.expert_feed_forward_length"),
        }
    return settings


def _rearrange_gemma4(header: Header, config: Any, parts: Parts) -> None:
    for name in [name for name in parts if name.startswith("model.vision_tower.")]:
        del parts[name]
    for layer in range(config.num_hidden_layers):
        own = config.per_layer_config[layer]
        queries, keys = (
            n * own.head_dim for n in (own.num_attention_heads, own.num_key_value_heads)
        )
        parts.split(layer, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
        if config.enable_moe_block:
            # As the router's gains, these cost the experts' blocks no conversion.
            stack = parts[name := f"blk.{layer}.ffn_down_exps.weight"]
            if stack.scale:
                parts[name.replace("weight", "scale")] = Part.whole(stack.scale)
                parts[name] = replace(stack, scale=None)
            sizes = (config.num_experts, config.moe_intermediate_size, config.hidden_size)
            parts.unstack(layer, *sizes)


GEMMA3 = Layout("gemma3_text", _NAMES, _gemma3_settings, _rearrange_gemma3, _gemma3_metadata)
GEMMA4 = Layout("gemma4_text", _GEMMA4_NAMES, _gemma4_settings, _rearrange_gemma4, _gemma4_metadata)
