"""Decides whether two questions ask the same."""

from __future__ import annotations

from collections.abc import Callable

from continuum.tiers.semantic.models import shared_model

DEFAULT_NLI = "cross-encoder/nli-deberta-v3-small"

Verifier = Callable[[str, str], bool | str]
"""Given the stored question and the new one, True to serve; else False, or the reason as text."""


class EntailmentVerifier:
    def __init__(self, model: str = DEFAULT_NLI, min_entailment: float = 0.9) -> None:
        self._name, self.min_entailment = model, min_entailment

    def __call__(self, stored: str, asked: str) -> bool | str:
        with shared_model("CrossEncoder", self._name, None).using() as model:
            pairs = [(stored, asked), (asked, stored)]
            scores = model.predict(pairs, apply_softmax=True, show_progress_bar=False)
            lowest = float(scores[:, model.config.label2id["entailment"]].min())
        return lowest >= self.min_entailment or f"entailment is only {lowest:.2f}"
