"""What a model's state is made of, and what makes two states interchangeable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import orjson

from continuum.keys import chain, digest

PAGE_TOKENS = 16


@dataclass(frozen=True)
class StateSpec:
    model: str
    """The model's identity."""
    numerics: str
    """Whatever else decides the bits and their layout: kernels, instruction set, device."""
    attention_layers: int
    page_layer_bytes: int
    recurrent_layers: int = 0
    checkpoint_layer_bytes: int = 0
    gdn_policy: str = "planned"
    gdn_restore: str = "exact"
    step_tokens: int = 256

    @property
    def hybrid(self) -> bool:
        return self.recurrent_layers > 0

    @property
    def page_bytes(self) -> int:
        return self.attention_layers * self.page_layer_bytes

    @property
    def checkpoint_bytes(self) -> int:
        return self.recurrent_layers * self.checkpoint_layer_bytes

    @cached_property
    def json(self) -> bytes:
        return orjson.dumps(astuple(self))

    def root_key(self, namespace: str) -> bytes:
        return digest("state", self.json, namespace)

    def page_keys(self, namespace: str, tokens: Sequence[int]) -> list[bytes]:
        """The root's key, then the chained key of each whole page."""
        keys = [self.root_key(namespace)]
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            keys.append(chain(keys[-1], tokens[end - PAGE_TOKENS : end]))
        return keys


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
