"""Guesses at a reply's next tokens, and whether checking them is worth its cost.

A guess is only ever compared with the token that the model draws, so it cannot change a reply.
No clock is read, so what is drafted does not depend on the speed of the machine.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_DRAFT_TOKENS = 17
"""With the token before them, three whole tiles of the matrix product."""
MAX_HEAD_TOKENS = 3

_MATCH_CLASSES = (1, 2, 4, 8, 24)  # by the most tokens that matched
_PRIORS = {True: (0.2, 0.45, 0.6, 0.8, 0.92), False: (0.1, 0.3, 0.45, 0.6, 0.8)}  # by is_reply
_HEAD_PRIOR, _HEAD_REST_TOKENS = 0.7, 16
_START = chr(0x10FFFF)  # stands before a reply's first token


class Costs(NamedTuple):
    """As shares of a pass of one row, which spends its time reading the weights."""

    row: float
    """What one more row adds."""
    head: float | None = None
    """What a guess of the model's draft head takes, if it has one."""


@dataclass(slots=True)
class _Odds:
    """How often a kind of guess has been right of late."""

    chance: float

    def observe(self, was_right: bool) -> None:
        self.chance += (was_right - self.chance) * (0.2 if was_right else 0.25)


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    num_from_head: int = 0
    """How many tokens to ask of the model's own draft head instead."""

    @property
    def size(self) -> int:
        return len(self.tokens) + self.num_from_head

    def cut(self, size: int) -> Draft:
        return Draft(self.tokens[:size], min(self.num_from_head, size))


class _Match(NamedTuple):
    is_reply: bool
    length: int
    continuation: str


def _text(tokens: Iterable[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching."""
    return "".join(map(chr, tokens))


class Drafter:
    """For one reply. It continues the reply's last tokens as they went on somewhere else."""

    def __init__(
        self, prompt: Sequence[int], replies: Iterable[Sequence[int]], costs: Costs
    ) -> None:
        """`replies` are earlier ones, the likeliest first."""
        self._replies = [_START + _text(reply) for reply in replies]
        self._own = _text(prompt) + _START
        self._odds = {kind: [*map(_Odds, chances)] for kind, chances in _PRIORS.items()}
        self._matches: list[_Match] = []
        self._costs, self._head_odds = costs, _Odds(_HEAD_PRIOR)
        self._rest, self._rested = _HEAD_REST_TOKENS, 0

    def push(self, token: int) -> None:
        """Hears the next token. Guesses are scored against it whether or not they were run."""
        for match in self._matches:
            self._odds_of(match).observe(match.continuation[0] == chr(token))
        self._own += chr(token)
        self._rested += 1
        found = [self._match(reply, is_reply=True) for reply in self._replies]
        closest = max(filter(None, found), key=lambda match: match.length, default=None)
        self._matches = [*filter(None, (closest, self._match(self._own, is_reply=False)))]

    def plan(self, limit: int, num_sequences: int) -> Draft:
        """Each token whose chance of being accepted outweighs what it costs the whole batch."""
        # A token gained saves one sequence's share of a pass.
        row_cost, head_cost = self._costs
        passes = num_sequences / (1 + row_cost * (num_sequences - 1))
        best = max(self._matches, key=lambda match: self._odds_of(match).chance, default=None)
        if best:
            ahead = range(min(limit, len(best.continuation)))
            chances = (self._odds_of(best, further).chance for further in ahead)
            if count := _worth_trying(chances, row_cost * passes):
                return Draft([*map(ord, best.continuation[:count])])
        if head_cost is None:
            return Draft()
        # The head's guesses cannot be scored for free, so it is tried again ever more rarely.
        if self._rested >= self._rest and self._head_odds.chance < _HEAD_PRIOR:
            self._head_odds.chance, self._rest = _HEAD_PRIOR, 2 * self._rest
        chances = (self._head_odds.chance for _ in range(min(limit, MAX_HEAD_TOKENS)))
        return Draft((), _worth_trying(chances, (row_cost + head_cost) * passes))

    def score_head(self, num_accepted: int, num_drafted: int) -> None:
        for index in range(min(num_accepted + 1, num_drafted)):
            self._head_odds.observe(index < num_accepted)
        self._rested = 0

    def _odds_of(self, match: _Match, further: int = 0) -> _Odds:
        length = min(match.length + further, _MATCH_CLASSES[-1])
        return self._odds[match.is_reply][bisect_left(_MATCH_CLASSES, length)]

    def _match(self, source: str, is_reply: bool) -> _Match | None:
        """The last of the places in `source` that share the most of the reply's ending."""
        length, end, limit = 0, 0, len(source) - 1
        while length < min(_MATCH_CLASSES[-1], len(self._own)):
            if (at := source.rfind(self._own[-length - 1 :], 0, limit)) < 0:
                break
            length += 1
            end = limit = at + length
        continuation = source[end : end + MAX_DRAFT_TOKENS].partition(_START)[0]
        if not length or not continuation:
            return None
        # Two replies that are the same from their start are as alike as can be known yet.
        is_same_so_far = is_reply and end == length
        return _Match(is_reply, max(length, 3 * is_same_so_far), continuation)


def _worth_trying(chances: Iterable[float], cost: float) -> int:
    count, all_right = 0, 1.0
    for chance in chances:
        all_right *= chance
        if all_right <= cost:
            break
        count += 1
    return count
