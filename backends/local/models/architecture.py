"""A checkpoint's shape, read through the config classes of `transformers`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from continuum.backends.local.kernels.interface import AttentionShape, GdnShape
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.models.rope import Rope, why_not_tabled
from continuum.errors import InvalidRequest, describe

if TYPE_CHECKING:
    from continuum.backends.local.loading.weights import Weights
    from continuum.backends.local.models.decoder import Decoder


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


class Family(NamedTuple):
    """Checkpoints that one model file computes. Other layers or activations go to transformers."""

    build: Callable[[Architecture, Weights], Decoder]
    layer_types: Sequence[str] = ("full_attention",)
    activations: Sequence[str] = ("silu", "swish")
    has_partial_rope: bool = False
    reads_images: bool = False
    read_experts: Callable[[Any], ExpertsShape | None] = lambda config: None


FAMILIES: dict[str, Family] = {}
"""By `model_type`, less any "_text"."""


@dataclass(frozen=True)
class Architecture:
    family: Family
    config: Any
    """The text model's, for what is particular to the family."""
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


def read_architecture(source: ModelSource) -> Architecture:
    refusal = f"{source.path} does not run on the kernels"
    if source.runs_own_code:
        raise NotOnKernels(f"{refusal}: it has its own code")
    if (model_type := source.model_type().removesuffix("_text")) not in FAMILIES:
        raise NotOnKernels(f"{refusal}: its model_type is {model_type!r}")
    outer = source.config()
    try:
        return _architecture(source, FAMILIES[model_type], outer, outer.get_text_config())
    except NotOnKernels as error:
        raise NotOnKernels(f"{refusal}: {error}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{source.path} is not supported: {error}") from None
    except Exception as error:
        raise InvalidRequest(
            f"{source.path}/config.json is not valid: {describe(error)}"
        ) from error


def _architecture(source: ModelSource, family: Family, outer: Any, config: Any) -> Architecture:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if others := set(kinds) - set(family.layer_types):
        raise NotOnKernels(f"it has {', '.join(sorted(others))} layers")
    if "full_attention" not in kinds:
        raise NotOnKernels("it has no full_attention layer")
    if config.hidden_act not in family.activations:
        raise NotOnKernels(
            f"its activation is {config.hidden_act!r}, not {family.activations[0]!r}"
        )
    if objection := why_not_tabled(config):
        raise NotOnKernels(objection)

    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = AttentionShape(
        heads, config.num_key_value_heads or heads, head_size, source.kv_type
    )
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

    rope = Rope(config, head_size, family.has_partial_rope)
    return Architecture(
        family=family,
        config=config,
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
        eos_ids=source.eos_ids(config),
        experts=family.read_experts(config),
        multimodal_config=outer
        if family.reads_images and hasattr(outer, "vision_config")
        else None,
    )
