"""Finds out, on a few tokens, how far a model's state can be trusted.

Nothing in `transformers` promises that a cache holds all of a model's state, or that a model goes
on rightly from one with several tokens at once. Mamba's scan, for one, then starts from zeros.
"""

from __future__ import annotations

import random
from typing import Any

import torch

from continuum.backends.local.models.rope import LENGTH_DEPENDENT
from continuum.backends.local.runners.transformers.forward import Cache, Forward
from continuum.backends.local.runners.transformers.layout import Layout, Unsafe
from continuum.backends.local.runners.transformers.runners import Model
from continuum.concurrency import ForkSafe
from continuum.context import PAGE_TOKENS
from continuum.errors import InvalidRequest

TOLERANCE = 1e-3
"""Of log-probabilities, between a resumed run and a whole one."""
_STATE_TOLERANCE = 1e-3
_CAUSAL_TOLERANCE = 1e-2
"""Looser, since a model that fails it is refused: mere rounding must never do that."""
_SAMPLE_TOKENS, _SPLIT, _TOKENS = (3, 5), 11, 14


class Trials:
    def __init__(self, forward: Forward, vocab_size: int) -> None:
        generator = random.Random(0)
        self._tokens, self._other = (
            [generator.randrange(vocab_size) for _ in range(_TOKENS)] for _ in range(2)
        )
        self._forward = forward
        self._expected, self._final = forward(self._tokens, num_logits=_TOKENS)

    def check_causal(self) -> None:
        changed = self._tokens[:_SPLIT] + self._other[_SPLIT:]
        logits = self._forward(changed, num_logits=_TOKENS)[0]
        if not logits.isfinite().any(dim=1).all():
            raise InvalidRequest("its logits are not finite; its weights may be damaged")
        if not _agree(logits[:_SPLIT], self._expected[:_SPLIT], _CAUSAL_TOLERANCE):
            raise InvalidRequest("it is not causal: a token's logits depend on later tokens")

    def layout(self, context_tokens: int) -> Layout:
        samples = {n: self._forward(self._tokens[:n])[1] for n in _SAMPLE_TOKENS}
        return Layout(samples, context_tokens)

    def resumes_with(self, layout: Layout | None) -> int | None:
        """Through the layout, or with the model's own cache."""
        return next((width for width in (None, 1) if self._resumes(layout, width)), 0)

    def _resumes(self, layout: Layout | None, width: int | None) -> bool:
        model = Model(self._forward, ForkSafe(), layout, width)
        try:
            cache = self._forward(self._tokens[:_SPLIT])[1]
            if layout:
                pages, state = _flattened(layout, cache, _SPLIT)
                cache = layout.read(pages, state, _SPLIT)
            self._forward(self._other)  # it overwrites any state that the modules keep
            rest = self._tokens[_SPLIT:]
            logits, cache = model.advance(rest, _SPLIT, cache, len(rest))
            if layout:
                # A lost state may hardly show in three tokens' logits, but it does in the state.
                ours, whole = (_flattened(layout, c, _TOKENS) for c in (cache, self._final))
                if not all(map(_is_near, ours, whole)):
                    return False
        except Exception:  # a model that cannot go on this way may raise anything
            return False
        return cache is not None and _agree(logits, self._expected[_SPLIT:])


def _flattened(layout: Layout, cache: Cache, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    pages, state = torch.zeros(1, PAGE_TOKENS, layout.row_floats), torch.zeros(layout.state_floats)
    layout.write(cache, pages, [0], state, range(num_tokens))
    return pages, state


def _is_near(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.dist(a, b) <= _STATE_TOLERANCE * torch.linalg.vector_norm(b))


def _agree(a: torch.Tensor, b: torch.Tensor, tolerance: float = TOLERANCE) -> bool:
    return torch.allclose(a.log_softmax(-1), b.log_softmax(-1), rtol=0, atol=tolerance)


def length_dependent_rope(config: Any) -> dict[str, Any] | None:
    """Its parameters, if any kind of layer has such a RoPE."""
    given = getattr(config, "rope_parameters", None) or {}
    each = [given, *(value for value in given.values() if isinstance(value, dict))]
    return next((one for one in each if one.get("rope_type") in LENGTH_DEPENDENT), None)


@torch.inference_mode()
def examine(forward: Forward, config: Any, context_tokens: int) -> tuple[Model, str | None]:
    """Also says why its state cannot be reused, if it cannot."""
    trials, turn = Trials(forward, config.vocab_size), ForkSafe(lock_rank=-1)
    trials.check_causal()
    if rope := length_dependent_rope(config):
        is_once = rope["rope_type"] == "longrope"
        limit = (
            rope["original_max_position_embeddings"] if is_once else config.max_position_embeddings
        )
        model = Model(forward, turn, None, trials.resumes_with(None), limit, is_once)
        return model, f"its RoPE scaling, {rope['rope_type']!r}, depends on the total length"
    try:
        layout = trials.layout(context_tokens)
        if (width := trials.resumes_with(layout)) == 0:
            raise Unsafe("a trial run from saved state did not match a whole one")
    except Unsafe as cause:
        return Model(forward, turn, None, trials.resumes_with(None)), str(cause)
    return Model(forward, turn, layout, width), None
