"""Mistral and Ministral: Llama with a sliding window. Ministral 3 also scales its queries."""

from __future__ import annotations

from typing import Any

from continuum.backends.local.models import llama
from continuum.backends.local.models.architecture import SLIDING_OR_FULL

MODEL_TYPES = ("mistral", "ministral", "ministral3")


def _objection(config: Any) -> str | None:
    """The multimodal layout may hold any text model."""
    return None if config.model_type in MODEL_TYPES else f"it holds a {config.model_type!r}"


FAMILY = llama.FAMILY._replace(layer_types=SLIDING_OR_FULL, objection=_objection)
