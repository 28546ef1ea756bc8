"""What an architecture must tell, and the keys and tensors' names that most of them share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import transformers

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.tensors import Part, Parts
from continuum.errors import describe

NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.#.attn_norm": "model.layers.#.input_layernorm",
    "blk.#.attn_q": "model.layers.#.self_attn.q_proj",
    "blk.#.attn_k": "model.layers.#.self_attn.k_proj",
    "blk.#.attn_v": "model.layers.#.self_attn.v_proj",
    "blk.#.attn_output": "model.layers.#.self_attn.o_proj",
    "blk.#.ffn_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_gate": "model.layers.#.mlp.gate_proj",
    "blk.#.ffn_up": "model.layers.#.mlp.up_proj",
    "blk.#.ffn_down": "model.layers.#.mlp.down_proj",
}
"""From a file's names to those of `transformers`, with or without ".weight" and ".bias"."""
HEAD_NORM_NAMES = {
    "blk.#.attn_q_norm": "model.layers.#.self_attn.q_norm",
    "blk.#.attn_k_norm": "model.layers.#.self_attn.k_norm",
}
EXPERT_NAMES = {
    "blk.#.ffn_gate_inp": "model.layers.#.mlp.gate",
    "blk.#.ffn_gate.#": "model.layers.#.mlp.experts.#.gate_proj",
    "blk.#.ffn_up.#": "model.layers.#.mlp.experts.#.up_proj",
    "blk.#.ffn_down.#": "model.layers.#.mlp.experts.#.down_proj",
}
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_YARN_KEYS = {"yarn_attn_factor": "attention_factor"}
_YARN_KEYS |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def split_attention(header: Header, config: Any, parts: Parts) -> None:
    """A converter may have joined the queries, keys and values."""
    queries, keys = config.num_attention_heads, config.num_key_value_heads
    heads = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    for layer in range(config.num_hidden_layers):
        parts.split(layer, "attn_qkv", {name: n * config.head_dim for name, n in heads.items()})
        for name, count in heads.items():
            parts[f"blk.{layer}.{name}.weight"].check_rows(count * config.head_dim)


class Layout(NamedTuple):
    """How a `general.architecture` is stored."""

    model_type: str
    names: Mapping[str, str] = NAMES
    """A tensor that has no name here is refused, since to skip it would change the replies."""
    settings: Callable[[Header], dict[str, Any]] = lambda header: {}
    """The config's arguments, beyond or in place of the common ones."""
    rearrange: Callable[[Header, Any, Parts], None] = split_attention
    """Given the config, undoes what the converter did to the tensors."""
    metadata: Callable[[Header], dict[str, Any]] = lambda header: {}
    """Keys, less the architecture's name, that the rest is to read in place of the file's."""

    def convert(self, header: Header) -> tuple[Any, dict[str, Part]]:
        """The config, and the weights by name."""
        if any(key.startswith("prism.hadamard") for key in header.metadata):
            raise Malformed("has weights in a Hadamard basis, which is not supported")
        own = {f"{header.architecture}.{key}": v for key, v in self.metadata(header).items()}
        header = replace(header, metadata=header.metadata | own)
        parts = Parts.of(header)
        settings = _common_settings(header, parts) | self.settings(header)
        blocks = header.size("{arch}.block_count")
        if beyond := next((name for name in parts if name.startswith(f"blk.{blocks}.")), None):
            raise Malformed(f"has the tensor {beyond!r:.80}, but a block_count of {blocks}")
        try:
            config = transformers.AutoConfig.for_model(self.model_type, **settings)
        except Exception as error:  # its validators raise errors of several kinds
            raise Malformed(f"has metadata that are not valid: {describe(error)}") from error
        if divisors := parts.pop("rope_freqs.weight", None):
            count = header.size("{arch}.rope.dimension_count", settings["head_dim"]) // 2
            config.rope_divisors = divisors.check_rows(count).read().float().flatten().tolist()
        self.rearrange(header, config, parts)
        return config, {self._rename(name, header): part for name, part in parts.items()}

    def _rename(self, name: str, header: Header) -> str:
        pattern = _NUMBER.sub("#", name.replace("#", "?") + ".").removesuffix(".")
        stem, _, kind = pattern.rpartition(".")
        if pattern in self.names:
            renamed = self.names[pattern]
        elif stem in self.names and kind in ("weight", "bias"):
            renamed = f"{self.names[stem]}.{kind}"
        else:
            raise Malformed(
                f"has the tensor {name!r:.80}, which is no part of the architecture "
                f"{header.architecture!r} as it is supported"
            )
        return renamed.replace("#", "{}").format(*_NUMBER.findall(name + "."))


def num_layers(header: Header) -> int:
    """Without those that only guess tokens ahead."""
    blocks = header.size("{arch}.block_count", most=len(header.tensors))
    return blocks - header.size("{arch}.nextn_predict_layers", 0, most=blocks - 1)


def layer_types(header: Header, period: int) -> dict[str, Any]:
    """With `sliding_window`. Unless the file says more, each period's last layer has none."""
    window, count = header.size("{arch}.attention.sliding_window", 0), num_layers(header)
    key = f"{header.architecture}.attention.sliding_window_pattern"
    if isinstance(header.metadata.get(key), list):
        if len(slides := header.items(key, bool)) != count:
            raise Malformed(f"has {len(slides)} items in {key}, for {count} layers")
    else:
        period = header.size(key, period)
        slides = [(n + 1) % period > 0 for n in range(count)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _common_settings(header: Header, parts: Parts) -> dict[str, Any]:
    embedding, hidden_size = parts["token_embd.weight"], header.size("{arch}.embedding_length")
    if embedding.info.shape[1:] != (hidden_size,):
        raise Malformed(f"has embeddings of shape {embedding.info.shape}, not {hidden_size} wide")
    heads = header.size("{arch}.attention.head_count")
    if not 0 <= (epsilon := header.get("{arch}.attention.layer_norm_rms_epsilon", float)) < 1:
        raise Malformed(f"has {epsilon} for its norms' epsilon")
    return {
        "vocab_size": len(embedding.rows),
        "hidden_size": hidden_size,
        "intermediate_size": header.size("{arch}.feed_forward_length", 0),
        "num_hidden_layers": num_layers(header),
        "num_attention_heads": heads,
        "num_key_value_heads": header.size("{arch}.attention.head_count_kv", heads),
        "head_dim": header.size("{arch}.attention.key_length", hidden_size // heads),
        "max_position_embeddings": header.size("{arch}.context_length", most=2**31 - 1),
        "rms_norm_eps": epsilon,
        "rope_parameters": rope_parameters(header),
        "tie_word_embeddings": "output.weight" not in parts,
        # The tokenizer has these, and a class's defaults may lie outside the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def rope_parameters(header: Header) -> dict[str, Any]:
    theta = header.get("{arch}.rope.freq_base", float, 10000.0)
    older = header.get("{arch}.rope.scale_linear", float, 0.0)
    factor = header.get("{arch}.rope.scaling.factor", float, older)
    kind = header.get("{arch}.rope.scaling.type", str, "linear")
    if theta <= 0 or factor < 0:
        raise Malformed(f"has a RoPE base of {theta} and a factor of {factor}")
    if kind == "none" or (kind in ("linear", "yarn") and factor in (0, 1)):
        return {"rope_type": "default", "rope_theta": theta}
    if kind not in ("linear", "yarn"):
        raise Malformed(f"has the RoPE scaling {kind!r:.40}, which is not supported")
    parameters: dict[str, Any] = {"rope_type": kind, "rope_theta": theta, "factor": factor}
    if kind == "yarn":
        context = header.size("{arch}.context_length", most=2**31 - 1)
        parameters["original_max_position_embeddings"] = header.size(
            "{arch}.rope.scaling.original_context_length", context, most=2**31 - 1
        )
        if not header.get("{arch}.rope.scaling.yarn_truncate", bool, True):
            parameters["truncate"] = False
        for key, name in _YARN_KEYS.items():
            if value := header.get(f"{{arch}}.rope.scaling.{key}", float, 0.0):
                parameters[name] = value
    return parameters
