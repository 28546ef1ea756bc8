"""Writes a checkpoint with a byte-level BPE tokenizer as GGUF, the way llama.cpp lays it out.

It shares nothing with the reader. Tensors' names come from the `gguf` package's own table.
"""

import hashlib
import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as BlockType
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.blocks import quantise

# With these, `write_model` gives rows of whole blocks in every type.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
WIDE |= {"num_attention_heads": 4, "head_dim": 64}
WIDE_HYBRID = WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
WIDE_HYBRID |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
WIDE_EXPERTS = WIDE_HYBRID | {"num_experts": 4, "num_experts_per_tok": 2}
WIDE_EXPERTS |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}

ARCHITECTURES = {"qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe", "qwen3_next": "qwen3next"}
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
HEAD_NAMES = {"fc": "eh_proj", "norm": "shared_head.norm"}
HEAD_NAMES |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


def write_gguf(folder, path, type="F32", *, metadata=(), edit=None, tensors_per_part=0):
    """`type` is that of the matrices. A key of `metadata` that is None is left out, and
    `edit(tensors)` may change the arrays, which it gets by their names in the file."""
    folder = Path(str(folder).removeprefix("hf:"))
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    model_type = config.model_type.removesuffix("_text")
    arch = ARCHITECTURES.get(model_type, model_type)
    tensors = _tensors(load_file(folder / "model.safetensors"), config, arch)
    keys = {f"{arch}.{key}": value for key, value in _shape(config, tensors).items()}
    if edit:
        edit(tensors)
    keys |= vocabulary(folder) | dict(metadata)
    return write_file(path, arch, keys, tensors, BlockType[type], tensors_per_part)


def write_file(path, arch, metadata, tensors=(), type=BlockType.F32, tensors_per_part=0):
    """Returns the path of the first part."""
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in dict(tensors).items():
        is_exact = values.ndim == 1 or "conv1d" in name or "ffn_gate_inp" in name
        own = BlockType.F32 if is_exact else type
        writer.add_tensor(name, quantise(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def _shape(config, tensors):
    rope = config.rope_parameters
    given = config.to_dict() | rope
    keys = {key: given[name] for name, key in KEYS.items() if given.get(name)}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if any("nextn" in name for name in tensors):
        keys |= {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}
    return keys


def vocabulary(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    template, added = folder / "chat_template.jinja", tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    kinds = [gguf.TokenType.NORMAL] * len(ids)
    for token in added:
        kinds[token["id"]] = gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": template.read_text()
        if template.exists()
        else settings.get("chat_template"),
    }


def _tensors(weights, config, arch):
    layers, tensors, experts = config.num_hidden_layers, {}, {}
    [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == arch)
    names = gguf.get_tensor_name_map(known, layers + 1)
    for stored, weight in weights.items():
        name = stored.replace("mtp.layers.0", f"model.layers.{layers}")
        if name.startswith("mtp."):
            part = HEAD_NAMES[name.split(".")[1]].replace(".", "_")
            tensors[f"blk.{layers}.nextn.{part}.weight"] = weight.float() + (part != "eh_proj")
        elif match := re.fullmatch(
            r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj.*", name
        ):
            experts.setdefault(f"blk.{match[1]}.ffn_{match[3]}_exps.weight", {})[match[2]] = weight
        else:
            convert = (
                _llama if arch == "llama" else _hybrid if "linear_num_key_heads" in config else None
            )
            pieces = convert(name, weight.float(), config, arch) if convert else {name: weight}
            for piece, values in pieces.items():
                tensors[names.get_name(piece, try_suffixes=[".weight", ".bias"])] = values
    for name, stack in experts.items():
        tensors[name] = torch.stack([stack[str(n)] for n in range(len(stack))])
    if config.rope_parameters["rope_type"] == "llama3":
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return {name: np.ascontiguousarray(values.float()) for name, values in tensors.items()}


def _llama(name, weight, config, arch):
    if name.split(".")[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, not halves
        weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return {name: weight}


def _hybrid(name, weight, config, arch):
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    group, keys = value_heads // key_heads, key_heads * config.linear_key_head_dim

    def tiled(rows):
        return rows.unflatten(0, (key_heads, group, -1)).transpose(0, 1).flatten(0, 2)

    if name.endswith("norm.weight"):
        return {name: weight + ("linear_attn" not in name)}
    if name.endswith("shared_expert_gate.weight"):
        return {name: weight[0]}
    if "linear_attn" not in name:
        return {name: weight}
    weight = -weight.exp() if name.endswith("A_log") else weight.squeeze()
    name = name.replace("dt_bias", "dt_proj.bias")
    if "qkvz" in name:
        sizes = [config.linear_key_head_dim] * 2 + [group * config.linear_value_head_dim] * 2
        *qkv, z = (p.flatten(0, 1) for p in weight.unflatten(0, (key_heads, -1)).split(sizes, 1))
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    if arch == "qwen3next":
        return {name: weight}
    if "qkv" in name or "conv1d" in name:
        return {name: torch.cat([weight[: 2 * keys], tiled(weight[2 * keys :])])}
    return {name: tiled(weight.T).T if "out_proj" in name else tiled(weight)}


def add_to_ollama(folder, place, file, index="manifests", **layers):
    """As `ollama pull` leaves a model. `place` is host/namespace/model/tag."""
    files = file if isinstance(file, list) else [file] if file else []
    contents = [("model", each.read_bytes()) for each in files]
    for kind, value in layers.items():
        contents.append((kind, (value if isinstance(value, str) else json.dumps(value)).encode()))
    manifest = folder / index / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": add_blob(folder, content)}
        for kind, content in contents
    ]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def add_blob(folder, content):
    blob = folder / "blobs" / f"sha256-{hashlib.sha256(content).hexdigest()}"
    blob.parent.mkdir(parents=True, exist_ok=True)
    if not blob.exists():
        blob.write_bytes(content)
    return blob.name.replace("-", ":")
