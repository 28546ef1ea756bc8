"""A checkpoint's shape, read through the config classes of `transformers`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from continuum.backends.local.kernels.interface import AttentionShape, GdnShape
from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.models.rope import SCALINGS, Rope, why_not_tabled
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


SLIDING_OR_FULL = ("sliding_attention", "full_attention")


def read_heads(config: Any, layer: int) -> AttentionShape:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionShape(heads, config.num_key_value_heads or heads, head_size)


class Family(NamedTuple):
    """Checkpoints that one model file computes. Other layers or activations go to transformers."""

    build: Callable[[Architecture, Weights], Decoder]
    layer_types: Sequence[str] = ("full_attention",)
    activations: Sequence[str] = ("silu", "swish")
    has_partial_rope: bool = False
    reads_images: bool = False
    read_experts: Callable[[Any], ExpertsShape | None] = lambda config: None
    read_heads: Callable[[Any, int], AttentionShape] = read_heads
    """Of a layer, but for its window and the type of its pages."""
    rope_scalings: Sequence[str] = SCALINGS
    num_joined_layers: Callable[[Any], int] = lambda config: 0
    """See `Architecture.joined_pages`."""
    objection: Callable[[Any], str | None] = lambda config: None
    """Anything else in a config that it does not compute."""
    splits: Sequence[str] = ("tp", "pp")
    """The ways in which a group of ranks can share it."""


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
    """If the layers differ, that of one with the most heads to a KV head."""
    gdn: GdnShape | None
    rope: Rope
    eos_ids: frozenset[int]
    experts: ExpertsShape | None = None
    multimodal_config: Any = None
    """The outer config, if it has a vision tower."""
    layer_attention: tuple[AttentionShape, ...] = ()
    """For each layer, if they differ."""
    joined_pages: tuple[AttentionShape, ...] = ()
    """Layers whose pages differ in size lie side by side, as one layer of the pool."""

    def attention_of(self, layer: int) -> AttentionShape:
        return self.layer_attention[layer] if self.layer_attention else self.attention

    def angles_of(self, layer: int) -> slice | None:
        """Its columns of the RoPE table; None for all."""
        return self.rope.columns_of(SLIDING_OR_FULL[not self.attention_of(layer).window])

    @property
    def page_shapes(self) -> tuple[AttentionShape, ...]:
        """What one layer of the pool holds of a page."""
        return self.joined_pages or (self.attention,)

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        """The layers and bytes for each layer, of a page and then of a checkpoint."""
        recurrent = sum(self.is_recurrent)
        state_bytes = 4 * self.gdn.state_floats if self.gdn else 0
        return (
            1 if self.joined_pages else len(self.is_recurrent) - recurrent,
            4 * sum(shape.page_floats for shape in self.page_shapes),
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


def _layer_types(family: Family, config: Any) -> list[str]:
    """Refuses what the family does not compute."""
    if objection := family.objection(config):
        raise NotOnKernels(objection)
    if not getattr(config, "is_causal", True):
        raise NotOnKernels("its attention is bidirectional")
    slides = "sliding_attention" in family.layer_types and config.sliding_window is not None
    if slides and config.sliding_window < 1:
        raise InvalidRequest(f"its sliding window is {config.sliding_window} tokens")
    alike = [SLIDING_OR_FULL[not slides]] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or alike
    if others := set(kinds) - set(family.layer_types):
        raise NotOnKernels(f"it has {', '.join(sorted(others))} layers")
    if "sliding_attention" in kinds and not slides:
        raise InvalidRequest("it has sliding_attention layers, but no sliding_window")
    if not set(kinds) & set(SLIDING_OR_FULL):
        raise NotOnKernels("it has no full_attention layer")
    is_gemmas = hasattr(type(config), "hidden_activation")
    activation = config.hidden_activation if is_gemmas else config.hidden_act
    if activation not in family.activations:
        raise NotOnKernels(f"its activation is {activation!r}, not {family.activations[0]!r}")
    if objection := why_not_tabled(config, family.rope_scalings):
        raise NotOnKernels(objection)
    return kinds


def _architecture(source: ModelSource, family: Family, outer: Any, config: Any) -> Architecture:
    kinds = _layer_types(family, config)
    shapes = tuple(
        family.read_heads(config, layer)._replace(
            kv=source.kv_type, window=config.sliding_window if kind == "sliding_attention" else 0
        )
        for layer, kind in enumerate(kinds)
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
    if any(s.heads % s.kv_heads for s in shapes) or (gdn and gdn.value_heads % gdn.key_heads):
        raise InvalidRequest("its heads do not divide evenly among its key heads")

    head_sizes = {kind: shape.head_size for kind, shape in zip(kinds, shapes, strict=True)}
    rope = Rope(config, head_sizes, family.has_partial_rope)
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
        attention=max(shapes, key=lambda shape: shape.heads // shape.kv_heads),
        gdn=gdn,
        rope=rope,
        eos_ids=source.eos_ids(config),
        experts=family.read_experts(config),
        multimodal_config=outer
        if family.reads_images and hasattr(outer, "vision_config")
        else None,
        layer_attention=shapes if len(set(shapes)) > 1 else (),
        joined_pages=shapes[: family.num_joined_layers(config)],
    )
