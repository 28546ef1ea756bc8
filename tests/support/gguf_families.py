"""Writes Gemma, Ministral 3, Qwen3-MoE, gpt-oss and Phi as GGUF, as llama.cpp lays them out."""

import math
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from tests.support.gguf import KEYS, write_file

ARCHITECTURES = {"ministral3": "mistral3", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
MORE_KEYS = KEYS | {
    "num_local_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "llama_4_scaling_beta": "attention.temperature_scale",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
SMALL_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def write_family(model, path, keys=(), names=(), architecture=None):
    """A key that is None is left out. `names` replaces parts of the tensors' names."""
    folder = Path(model.removeprefix("hf:"))
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    arch = ARCHITECTURES.get(kind := config.model_type.removesuffix("_text"), kind)
    tensors = dict(_tensors(load_file(folder / "model.safetensors"), config, arch))
    keys = _keys(config, arch, tensors) | dict(keys)
    for old, new in dict(names).items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    arrays = {name: np.ascontiguousarray(values.float()) for name, values in tensors.items()}
    arch = architecture or arch
    return write_file(path, arch, {f"{arch}.{key}": value for key, value in keys.items()}, arrays)


def _keys(config, arch, tensors):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    given = config.to_dict() | rope
    keys = {key: given[name] for name, key in MORE_KEYS.items() if given.get(name)}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if arch == "phi3":
        size = config.hidden_size // config.num_attention_heads
        keys["rope.dimension_count"] = int(size * rope["partial_rotary_factor"])
    if rope["rope_type"] == "longrope":
        stretch = math.log(rope["factor"], rope["original_max_position_embeddings"])
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + stretch)
        for which in ("long", "short"):
            tensors[f"rope_factors_{which}.weight"] = torch.tensor(rope[f"{which}_factor"])
    if arch == "gemma4":
        layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
        size = layers[-1].head_dim
        keys |= {
            "attention.sliding_window_pattern": ["sliding" in kind for kind in config.layer_types],
            "attention.key_length": size,
            "attention.key_length_swa": layers[0].head_dim,
            "attention.head_count_kv": [each.num_key_value_heads for each in layers],
            "rope.dimension_count": size,
            "feed_forward_length": [
                len(tensors[f"blk.{n}.ffn_up.weight"]) for n in range(len(layers))
            ],
        }
        tensors["rope_freqs.weight"] = torch.where(torch.arange(size // 2) < size // 8, 1, 1e30)
    return keys


def _tensors(weights, config, arch):
    [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names, experts = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}
    for stored, weight in weights.items():
        name = stored.removeprefix("language_model.")
        layer, own = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)", name).groups()
        if "vision" in name or "projector" in name:
            continue
        if own in SMALL_NAMES:
            yield f"blk.{layer}.{SMALL_NAMES[own]}", weight
        elif match := re.search(r"experts\.(\d+)\.(\w+)_proj", own):
            experts.setdefault(f"blk.{layer}.ffn_{match[2]}_exps.weight", {})[match[1]] = weight
        elif match := re.search(r"experts\.(\w+)_proj(_bias)?", own):
            stacks = {match[1]: weight}
            if arch == "gpt-oss":
                weight = weight if match[2] else weight.mT
                halves = {"gate": weight[:, ::2], "up": weight[:, 1::2]}
                stacks = {"down": weight} if match[1] == "down" else halves
            for stem, stack in stacks.items():
                yield f"blk.{layer}.ffn_{stem}_exps.{'bias' if match[2] else 'weight'}", stack
        else:
            if arch == "gemma3" and name.endswith("norm.weight"):
                weight = weight + 1
            if arch == "mistral3" and own.startswith(("self_attn.q", "self_attn.k")):
                pairs = weight.unflatten(0, (-1, 2, config.head_dim // 2))
                weight = pairs.transpose(1, 2).flatten(0, 2)
            yield names.get_name(name, try_suffixes=[".weight", ".bias"]), weight
    for name, stack in experts.items():
        yield name, torch.stack([stack[str(n)] for n in range(len(stack))])
