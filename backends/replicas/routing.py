"""Which replica gets a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from continuum.calls import Request
from continuum.context import PAGE_TOKENS
from continuum.keys import common_prefix_len

BYTES_PER_TOKEN = 4


class Prompt(NamedTuple):
    """Enough of a call to tell what it shares with one whose state does not exist yet."""

    owner: tuple[str, str]
    text: bytes

    @classmethod
    def of(cls, request: Request, namespace: str) -> Prompt:
        content = [request.options.get("tools"), request.prompt or request.messages]
        return cls((request.model, namespace), orjson.dumps(content))

    def shared_tokens(self, other: Prompt) -> int:
        """An estimate."""
        shared_bytes = common_prefix_len(self.text, other.text) if self.owner == other.owner else 0
        return shared_bytes // BYTES_PER_TOKEN


class Candidate(NamedTuple):
    usable_len: int
    """How much of the prompt the replica could skip now."""
    running: Sequence[Prompt]
    last_turn: int


def choose(prompt: Prompt | None, candidates: Sequence[Candidate], max_lead: int) -> int:
    """The longest prefix, among those with fewer than `max_lead` calls more than the idlest.

    Prefixes count in whole pages, less one for each running call, so that a short one that all
    share does not draw all. Ties go to the idlest, and then take turns, as all do without a prompt.
    """
    least = min(len(each.running) for each in candidates)

    def merit(index: int) -> tuple[int, ...]:
        usable_len, running, last_turn = candidates[index]
        if prompt is None:
            return (-last_turn,)
        prefix_len = max([usable_len, *map(prompt.shared_tokens, running)])
        has_room = len(running) - least < max_lead
        return has_room, prefix_len // PAGE_TOKENS - len(running), -len(running), -last_turn

    return max(range(len(candidates)), key=merit)
