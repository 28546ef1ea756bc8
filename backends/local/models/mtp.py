"""Qwen3.5's multi-token prediction head: one more layer, which guesses the token after next."""

from __future__ import annotations

from continuum.backends.local.kernels.interface import Array
from continuum.backends.local.loading.weights import Tensors, Weights
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.local.models.decoder import Batch, GatedMlp, Norm
from continuum.backends.local.models.experts import Experts
from continuum.backends.local.models.qwen3_5 import NORM_OFFSET, GatedAttention

_LAYER = "mtp.layers.0"
_NORMS = (
    *("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
    *(f"{_LAYER}.input_layernorm", f"{_LAYER}.post_attention_layernorm"),
)


def has_head(tensors: Tensors) -> bool:
    return all(f"{name}.weight" in tensors for name in ("mtp.fc", *_NORMS))


def head_cost(arch: Architecture) -> float:
    """Roughly the share of the model's weights that one guess reads."""
    experts = arch.experts
    mlp_size = experts.per_token * experts.size + experts.shared_size if experts else arch.mlp_size
    layer = 6 * arch.hidden_size + 3 * mlp_size
    return (arch.vocab_size + layer) / (arch.vocab_size + len(arch.is_recurrent) * layer)


class MtpHead:
    """A row joins a token's embedding with the model's hidden row of the token before it."""

    def __init__(self, arch: Architecture, weights: Weights) -> None:
        self._kernels, self._size = weights.kernels, arch.hidden_size
        self._embedding_norm, self._hidden_norm, self._norm, self._mixer_norm, self._mlp_norm = (
            Norm(weights, name, self._size, arch.norm_eps, NORM_OFFSET) for name in _NORMS
        )
        self._join = weights.linear(2 * self._size, {"mtp.fc": self._size})
        self._mixer = GatedAttention(arch, weights, len(arch.is_recurrent), _LAYER)
        has_experts = f"{_LAYER}.mlp.gate.weight" in weights
        self._mlp = (Experts if has_experts else GatedMlp)(arch, weights, f"{_LAYER}.mlp")

    def attend(self, embeddings: Array, hidden_before: Array, batch: Batch) -> Array:
        """Writes the head's keys and values. Rows that guess nothing need no more than this."""
        both = self._kernels.empty(len(embeddings), 2 * self._size)
        both[:, : self._size] = self._embedding_norm(embeddings)
        both[:, self._size :] = self._hidden_norm(hidden_before)
        x = self._kernels.linear(both, *self._join)
        return self._mixer(self._mixer_norm(x), x, batch)

    def finish(self, x: Array) -> Array:
        """Hidden rows like the model's own."""
        return self._norm(self._mlp(self._mlp_norm(x), x))
