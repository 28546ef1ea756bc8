"""Loads a model with `transformers`, and runs it on one sequence."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from continuum.backends.local.loading.source import ModelSource
from continuum.errors import InvalidRequest

Cache = Any
"""Whatever a model hands back in order to go on from where it stopped."""
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")


class Forward:
    def __init__(self, source: ModelSource, load: Callable[..., Any]) -> None:
        self._model = _load(source, load)
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in parameters), None)
        self._accepts = parameters.keys()

    @torch.inference_mode()
    def __call__(
        self, tokens: Sequence[int], start: int = 0, cache: Cache = None, num_logits: int = 1
    ) -> tuple[torch.Tensor, Cache]:
        """The last tokens' logits and the new cache. `cache`, at `start` tokens, is used up."""
        positions = torch.arange(start, start + len(tokens))
        offered = {
            "use_cache": True,
            "logits_to_keep": max(num_logits, 1),  # 0 would mean all
            "cache_position": positions,
        }
        if start:  # not every model reads them off its cache
            offered["position_ids"] = positions[None]
        arguments = {name: value for name, value in offered.items() if name in self._accepts}
        if cache is not None and self._cache_name:
            arguments[self._cache_name] = cache
        output = self._model(input_ids=torch.tensor([tokens]), **arguments)
        logits = output.logits[0]
        cache = getattr(output, self._cache_name, None) if self._cache_name else None
        return logits[len(logits) - num_logits :].float(), cache


def _load(source: ModelSource, load: Callable[..., Any]) -> Any:
    source.weights()  # it names a damaged file
    model, report = load(
        dtype=torch.float32, output_loading_info=True, ignore_mismatched_sizes=True
    )
    # transformers would go on with random numbers in their place.
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequest(f"the checkpoint in {source.path} lacks the weight {missing[0]}")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise InvalidRequest(
            f"{name} in {source.path} has the shape {tuple(stored)}, "
            f"but config.json implies {tuple(expected)}"
        )
    # fp32 weights are still the file's own pages, which an edit in place would change or take away.
    for weight in model.parameters():
        weight.data = weight.data.clone()
    source.check_unchanged()
    return model.eval()
