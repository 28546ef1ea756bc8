"""A checkpoint's shape, read through the config classes of `transformers`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from continuum.backends.local.files import read_json
from continuum.backends.local.kernels.interface import AttentionShape, GdnShape
from continuum.backends.local.rope import Rope
from continuum.errors import InvalidRequest, describe


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    context_tokens: int
    norm_eps: float
    ties_embeddings: bool
    is_recurrent: tuple[bool, ...]
    """For each layer."""
    attention: AttentionShape
    gdn: GdnShape | None
    rope: Rope
    eos_ids: frozenset[int]

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        """The layers and bytes for each layer, of a page and then of a checkpoint."""
        recurrent = sum(self.is_recurrent)
        state_bytes = 4 * self.gdn.state_floats if self.gdn else 0
        return (
            len(self.is_recurrent) - recurrent,
            4 * self.attention.page_floats,
            recurrent,
            state_bytes,
        )


def read_architecture(folder: Path) -> Architecture:
    try:
        outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return _architecture(folder, outer, outer.get_text_config())
    except InvalidRequest as error:
        raise InvalidRequest(f"{folder} is not supported: {error}") from None
    except Exception as error:
        raise InvalidRequest(f"{folder / 'config.json'} is not valid: {describe(error)}") from error


def _architecture(folder: Path, outer: Any, config: Any) -> Architecture:
    family = config.model_type.removesuffix("_text")
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    supported = (
        {"full_attention", "linear_attention"} if family == "qwen3_5" else {"full_attention"}
    )
    if others := set(kinds) - supported:
        raise InvalidRequest(f"it has {', '.join(sorted(others))} layers")
    if "full_attention" not in kinds:
        raise InvalidRequest("it has no full_attention layer")
    if config.hidden_act not in ("silu", "swish"):
        raise InvalidRequest(f"its activation is {config.hidden_act!r}, not 'silu'")

    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = AttentionShape(heads, config.num_key_value_heads or heads, head_size)
    gdn = None
    if "linear_attention" in kinds:
        gdn = GdnShape(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
    if heads % attention.kv_heads or (gdn and gdn.value_heads % gdn.key_heads):
        raise InvalidRequest("its heads do not divide evenly among its key heads")

    generation = folder / "generation_config.json"
    eos = [
        config.eos_token_id,
        read_json(generation).get("eos_token_id") if generation.exists() else None,
    ]
    rope = Rope(config, head_size, is_partial=family == "qwen3_5")
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        context_tokens=rope.context_tokens,
        norm_eps=config.rms_norm_eps,
        ties_embeddings=bool(outer.tie_word_embeddings or config.tie_word_embeddings),
        is_recurrent=tuple(kind == "linear_attention" for kind in kinds),
        attention=attention,
        gdn=gdn,
        rope=rope,
        eos_ids=frozenset(
            i for ids in eos if ids is not None for i in (ids if isinstance(ids, list) else [ids])
        ),
    )
