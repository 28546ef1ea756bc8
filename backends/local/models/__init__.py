"""A short file for each family of models, written against the kernels' interface."""

from continuum.backends.local.architecture import Architecture
from continuum.backends.local.models import llama, qwen3_5
from continuum.backends.local.models.decoder import Decoder
from continuum.backends.local.weights import Weights


def build(architecture: Architecture, weights: Weights) -> Decoder:
    builder = qwen3_5.build if architecture.family == "qwen3_5" else llama.build
    return builder(architecture, weights)
