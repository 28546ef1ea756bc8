"""The default verifier: a logistic regression over what an entailment model makes of two texts.

The model was trained on statements. On questions its own verdict is a weak one, but its hidden
states tell a synonym from a related word, and a filler from a qualifier.
`benchmarks/semantic_fit.py` fits the weights, and must be run again when a signal changes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from continuum.tiers.semantic.models import SharedModel, shared_model
from continuum.tiers.semantic.order import reordering
from continuum.tiers.semantic.verifier import MAX_TOKENS, TOO_LONG, check_share, parts_to_verify
from continuum.tiers.semantic.words import words_of

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
REVISION = "6f5cf0a2b59cabb106aca4c287eed12e357e90eb"
"""The weights were fitted to this one's hidden states."""
WEIGHTS_FILE = "paraphrase.json"
LAYERS = (8, 12)
MAX_TOKENS_BOTH_WAYS = 64
"""A longer pair is read once, for time, with the longer text as the hypothesis."""
SHARPNESS = 10.0
"""How much more a token counts for being unlike every token of the other text."""

Signals = dict[str, list[float]]


class Reading(NamedTuple):
    """What the model made of one text as the premise and the other as the hypothesis."""

    logits: Tensor
    """Entailment, neutral, contradiction."""
    premise: Tensor
    """[layer, token, width], as is `hypothesis`."""
    hypothesis: Tensor


class ParaphraseVerifier:
    """No veto may apply, and the pair must score at least `min_score`, from 0 to 1."""

    def __init__(self, min_score: float = 0.7, *, device: str | None = None) -> None:
        self.min_score, self._device = check_share(min_score, "min_score"), device

    def __call__(self, stored: str, asked: str) -> bool | str:
        if stored == asked:
            return True
        signals = self.signals(stored, asked)
        if isinstance(signals, str):
            return signals
        score = score_of(signals)
        return score >= self.min_score or f"they score only {score:.2f} as paraphrases"

    def signals(self, stored: str, asked: str) -> Signals | str:
        """What the score is made of, or the reason why the two get none."""
        parts = parts_to_verify(stored, asked, self._model())
        if isinstance(parts, str):
            return parts
        shorter, longer = sorted(parts, key=lambda text: (len(text), text))
        readings = self._read(shorter, longer)
        if isinstance(readings, str):
            return readings
        *kinds, count = reordering(words_of(shorter), words_of(longer))
        return {
            "entailment": _entailment(readings),
            "length": [float(len(readings) == 1)],
            "order": [*map(float, kinds), math.log1p(count)],
            "novelty": _novelty(readings),
        }

    def _model(self) -> SharedModel:
        return shared_model("CrossEncoder", MODEL, self._device, load_deberta)

    def _read(self, shorter: str, longer: str) -> list[Reading] | str:
        with self._model().using() as model:
            import torch

            pairs = model.tokenizer([shorter, longer], [longer, shorter], verbose=False)
            num_tokens = len(pairs["input_ids"][0])
            if num_tokens > MAX_TOKENS:
                return TOO_LONG
            if not {0, 1} <= set(pairs.sequence_ids(0)):
                return "one has no text that the verifier can read"
            num_ways = 2 if num_tokens <= MAX_TOKENS_BOTH_WAYS else 1
            ids = torch.tensor(pairs["input_ids"][:num_ways], device=model.device)
            with torch.inference_mode():
                output = model.model(ids, output_hidden_states=True)
        states = torch.stack([output.hidden_states[layer] for layer in LAYERS], 1)
        readings = []
        for way in range(num_ways):
            sides = ([side == n for side in pairs.sequence_ids(way)] for n in (0, 1))
            readings.append(Reading(output.logits[way], *(states[way][:, s] for s in sides)))
        return readings


def _entailment(readings: Sequence[Reading]) -> list[float]:
    """Log odds: of entailment in the weaker and the stronger direction, and of contradiction."""
    entails = [float(r.logits[0] - r.logits[1:].logsumexp(0)) for r in readings]
    contradicts = [float(r.logits[2] - r.logits[:2].logsumexp(0)) for r in readings]
    return [min(entails), max(entails), max(contradicts)]


def _novelty(readings: Sequence[Reading]) -> list[float]:
    """The mean state of the hypothesis's tokens, weighted to those that the premise lacks."""
    import torch
    from torch.nn.functional import normalize

    pooled = []
    for _, premise, hypothesis in readings:
        cosines = normalize(hypothesis, dim=-1) @ normalize(premise, dim=-1).mT
        shares = (-SHARPNESS * cosines.amax(-1)).softmax(-1)
        pooled.append((shares[..., None] * hypothesis).sum(1))
    return torch.cat(pooled).mean(0).tolist()


def score_of(signals: Signals) -> float:
    weights = _weights()
    terms = (w * x for name, xs in signals.items() for w, x in zip(weights[name], xs, strict=True))
    return (1 + math.tanh((weights["bias"] + math.fsum(terms)) / 2)) / 2


@cache
def _weights() -> Any:
    return json.loads(files(__package__).joinpath(WEIGHTS_FILE).read_bytes())


def load_deberta(load: Callable[..., Any]) -> Any:
    # It is stored in half precision, which is slow on a CPU.
    model = load(revision=REVISION, model_kwargs={"dtype": "float32"})
    for module in model.modules():
        if hasattr(module, "pos_ebd_size"):
            module.register_forward_pre_hook(_keep_reachable_positions, with_kwargs=True)
    return model


def _keep_reachable_positions(attention: Any, args: Any, kwargs: Any) -> None:
    """Every layer projects all 512 relative positions, which for a question is most of its work.

    Two tokens are never further apart than the text is long, so the rest are never read.
    """
    middle = attention.position_buckets
    attention.pos_ebd_size = reach = min(args[0].shape[1], middle)
    kwargs["rel_embeddings"] = kwargs["rel_embeddings"][middle - reach : middle + reach]
