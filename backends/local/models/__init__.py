"""A short file for each family of models, written against the kernels' interface."""

from continuum.backends.local.loading.weights import Weights
from continuum.backends.local.models import llama, qwen3_5, qwen3_next
from continuum.backends.local.models.architecture import Architecture
from continuum.backends.local.models.decoder import Decoder

_BUILDERS = {"qwen3_5": qwen3_5.build, "qwen3_5_moe": qwen3_5.build, "qwen3_next": qwen3_next.build}


def build(architecture: Architecture, weights: Weights) -> Decoder:
    return _BUILDERS.get(architecture.family, llama.build)(architecture, weights)
