"""What verifiers share, and the one that takes any entailment model."""

from __future__ import annotations

import re
from collections.abc import Callable

from continuum.errors import InvalidRequest
from continuum.tiers.semantic.models import SharedModel, shared_model
from continuum.tiers.semantic.order import reordering
from continuum.tiers.semantic.vetoes import replaces_one_word, replaces_terms, veto
from continuum.tiers.semantic.words import words_of

DEFAULT_NLI = "cross-encoder/nli-deberta-v3-small"
MAX_WORDS = 160
"""Of the part that differs. Two such texts fill the window of the usual entailment models."""
MAX_TOKENS = 512
TOO_LONG = "they differ over too long a stretch to verify"

Verifier = Callable[[str, str], bool | str]
"""Given the stored question and the new one, True to serve; else False, or the reason as text."""

_SENTENCE_END = re.compile(r"(?<=[.!?] )(?=[A-Z])|(?<=\n)")
_COURTESY = re.compile(
    r"^(?:(?:hi|hello|hey)[,!.] +)?(?:(?:please|kindly),? +)?"
    r"|,? +please(?=[.?!]*$)|(?<=[.?!,]) +(?:thanks|thank you)[.!]*$",
    re.IGNORECASE,
)


class EntailmentVerifier:
    """No veto may apply, and each question must entail the other with `min_entailment`.

    Where one term has been put for another, the model alone stands between a synonym and a
    different question, so only a fifth of that doubt is allowed; a fifth of that again where
    nothing else has changed, since people who reword a question seldom stop at one word. No
    weights are fitted to the model, so terms that may have changed roles are refused outright.
    """

    def __init__(
        self, model: str = DEFAULT_NLI, min_entailment: float = 0.5, *, device: str | None = None
    ) -> None:
        self._name, self._device = str(model), device
        self.min_entailment = check_share(min_entailment, "min_entailment")

    def __call__(self, stored: str, asked: str) -> bool | str:
        if stored == asked:
            return True
        parts = parts_to_verify(stored, asked, self._model())
        if isinstance(parts, str):
            return parts
        a, b = parts
        order = reordering(words_of(a), words_of(b))
        if order.pivoted or order.apart or order.adjacent or order.displaced:
            return "terms have changed places"
        caution = 25 if replaces_one_word(a, b) else 5 if replaces_terms(a, b) else 1
        needed = 1 - (1 - self.min_entailment) / caution
        lowest = self.entailment(a, b)
        if lowest >= needed:
            lowest = self.entailment(b, a)
        return lowest >= needed or f"entailment is only {lowest:.2f}"

    def entailment(self, premise: str, hypothesis: str) -> float:
        """The model's probability; 0 for a pair that it could not read to the end."""
        with self._model().using() as model:
            tokens = model.tokenizer(premise, hypothesis, verbose=False)["input_ids"]
            if len(tokens) > min(model.tokenizer.model_max_length, MAX_TOKENS):
                return 0.0
            labels = {name.lower(): number for number, name in model.config.id2label.items()}
            pair = [(premise, hypothesis)]
            [scores] = model.predict(pair, apply_softmax=True, show_progress_bar=False)
        return float(scores[labels["entailment"]])

    def _model(self) -> SharedModel:
        return shared_model("CrossEncoder", self._name, self._device)


def check_share(value: float, name: str) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidRequest(f"{name} must be from 0 to 1, not {value!r}")
    return value


def parts_to_verify(stored: str, asked: str, model: SharedModel) -> tuple[str, str] | str:
    """The two texts for the model to read, or the reason why it need not."""

    def is_known(word: str) -> bool:
        with model.using() as loaded:
            return len(loaded.tokenizer.tokenize(f" {word}")) == 1

    a, b = map(_plain, differing_parts(stored, asked))
    if max(len(a.split()), len(b.split())) > MAX_WORDS:
        return TOO_LONG
    return veto(stored, asked, is_known) or (a, b)


def differing_parts(a: str, b: str) -> tuple[str, str]:
    """Without the sentences that both begin or end with, which would drown the difference."""
    one, other = _SENTENCE_END.split(a), _SENTENCE_END.split(b)
    for end in (0, -1):
        while _can_spare(one, end) and _can_spare(other, end) and one[end] == other[end]:
            del one[end], other[end]
    return "".join(one).strip(), "".join(other).strip()


def _can_spare(sentences: list[str], end: int) -> bool:
    return any(map(str.strip, sentences[1:] if end == 0 else sentences[:-1]))


def _plain(text: str) -> str:
    """An entailment model takes a courtesy for a claim that the other text does not make."""
    text = _COURTESY.sub("", text) or text
    return text[:1].upper() + text[1:]
