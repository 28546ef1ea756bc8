"""A checkpoint's shape, read through the config classes of `transformers`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig

from continuum.backends.local.kernels.interface import AttentionShape, GdnShape
from continuum.backends.local.loading.folder import read_json
from continuum.backends.local.models.rope import Rope, why_not_tabled
from continuum.errors import InvalidRequest, describe

DENSE_FAMILIES = ("llama", "qwen2", "qwen3")
HYBRID_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


class NotOnKernels(InvalidRequest):
    """The checkpoint may be sound, but no family here computes it."""


class ExpertsShape(NamedTuple):
    layers: frozenset[int]
    """The others have a plain feed-forward."""
    num_experts: int
    per_token: int
    size: int
    shared_size: int
    renormalises: bool
    """Whether the chosen experts' weights are scaled to sum to one."""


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
    experts: ExpertsShape | None = None
    multimodal_config: Any = None
    """The outer config, if it has a vision tower."""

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


def read_config(folder: Path, *, runs_own_code: bool = False) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=runs_own_code)
    except Exception as error:
        raise _invalid(folder, error) from error


def _invalid(folder: Path, error: Exception) -> InvalidRequest:
    return InvalidRequest(f"{folder / 'config.json'} is not valid: {describe(error)}")


def read_eos_ids(folder: Path, *configs: Any) -> frozenset[int]:
    given = [getattr(config, "eos_token_id", None) for config in configs]
    if (generation := folder / "generation_config.json").exists():
        given.append(read_json(generation).get("eos_token_id"))
    return frozenset(
        i for ids in given if ids is not None for i in (ids if isinstance(ids, list) else [ids])
    )


def read_architecture(folder: Path) -> Architecture:
    family = str(read_json(folder / "config.json").get("model_type")).removesuffix("_text")
    if family not in (*DENSE_FAMILIES, *HYBRID_FAMILIES):
        raise NotOnKernels(f"{folder} does not run on the kernels: its model_type is {family!r}")
    outer = read_config(folder)
    try:
        return _architecture(folder, family, outer, outer.get_text_config())
    except NotOnKernels as error:
        raise NotOnKernels(f"{folder} does not run on the kernels: {error}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{folder} is not supported: {error}") from None
    except Exception as error:
        raise _invalid(folder, error) from error


def _architecture(folder: Path, family: str, outer: Any, config: Any) -> Architecture:
    is_hybrid = family in HYBRID_FAMILIES
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    supported = {"full_attention", "linear_attention"} if is_hybrid else {"full_attention"}
    if others := set(kinds) - supported:
        raise NotOnKernels(f"it has {', '.join(sorted(others))} layers")
    if "full_attention" not in kinds:
        raise NotOnKernels("it has no full_attention layer")
    if config.hidden_act not in ("silu", "swish"):
        raise NotOnKernels(f"its activation is {config.hidden_act!r}, not 'silu'")
    if objection := why_not_tabled(config):
        raise NotOnKernels(objection)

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

    rope = Rope(config, head_size, is_partial=is_hybrid)
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", 0),
        context_tokens=rope.context_tokens,
        norm_eps=config.rms_norm_eps,
        ties_embeddings=bool(outer.tie_word_embeddings or config.tie_word_embeddings),
        is_recurrent=tuple(kind == "linear_attention" for kind in kinds),
        attention=attention,
        gdn=gdn,
        rope=rope,
        eos_ids=read_eos_ids(folder, config),
        experts=_experts(config) if getattr(config, "num_experts", 0) and is_hybrid else None,
        multimodal_config=outer if is_hybrid and hasattr(outer, "vision_config") else None,
    )


def _experts(config: Any) -> ExpertsShape:
    count, per_token = config.num_experts, config.num_experts_per_tok
    if not 0 < per_token <= count:
        raise InvalidRequest(f"it sends each token to {per_token} of {count} experts")
    every, plain = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    is_next = config.model_type == "qwen3_next"
    layers = range(config.num_hidden_layers)
    return ExpertsShape(
        frozenset(n for n in layers if not is_next or ((n + 1) % every == 0 and n not in plain)),
        count,
        per_token,
        config.moe_intermediate_size,
        config.shared_expert_intermediate_size,
        renormalises=not is_next or config.norm_topk_prob,
    )
