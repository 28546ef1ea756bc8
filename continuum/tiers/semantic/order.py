"""Measures how the terms of two questions differ in order, which models tend to overlook."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import Match, SequenceMatcher
from itertools import combinations, pairwise
from typing import NamedTuple

from continuum.tiers.semantic.lexicon import COORDINATORS
from continuum.tiers.semantic.words import Kind, Word

Words = Sequence[Word]


class Reordering(NamedTuple):
    """The first six say whether two phrases have passed each other in that way."""

    listed: bool = False
    """As in "X and Y" against "Y and X"."""
    pivoted: bool = False
    """As in "X owes Y" against "Y owes X"."""
    apart: bool = False
    """As in "X for Y" against "Y instead of X"."""
    joined: bool = False
    """As in "X of Y" against "Y X"."""
    fronted: bool = False
    """As in "X in Y" against "in Y, X"."""
    adjacent: bool = False
    """As in "X Y" against "Y X"."""
    displaced: bool = False
    """A term stands between the two words where another stood."""
    num_new_neighbours: int = 0
    """Pairs of shared terms that are side by side in only one of the two."""


def reordering(a: Words, b: Words) -> Reordering:
    crossed = ((x, y) for x, y in combinations(_shared_phrases(a, b), 2) if x.b > y.b)
    found = Reordering()._asdict() | {_crossing(a, b, x, y): True for x, y in crossed}
    if not found["listed"]:  # the items of a list change neighbours and mean the same
        keys_a, keys_b = _keys(a), _keys(b)
        terms = {word.key for word in a if word.kind is not Kind.FUNCTION} & set(keys_b)
        slots_a, slots_b = _slots(keys_a, terms), _slots(keys_b, terms)
        left, taken = ({slot[::2] for slot in s} for s in (slots_a - slots_b, slots_b - slots_a))
        changed = set(pairwise(keys_a)) ^ set(pairwise(keys_b))
        found["displaced"] = bool(left & taken)
        found["num_new_neighbours"] = sum(map(terms.issuperset, changed))
    return Reordering(**found)


def _shared_phrases(a: Words, b: Words) -> list[Match]:
    """Taken longest first, wherever they stand; returned in the order of `a`."""
    left: list[object] = [*_keys(a)]
    right: list[object] = [*_keys(b)]
    phrases = []
    while (match := SequenceMatcher(None, left, right, False).find_longest_match()).size:
        if any(word.kind is not Kind.FUNCTION for word in a[match.a : match.a + match.size]):
            phrases.append(match)
        left[match.a : match.a + match.size] = [0] * match.size
        right[match.b : match.b + match.size] = [1] * match.size
    return sorted(phrases)


def _crossing(a: Words, b: Words, first: Match, second: Match) -> str:
    """`first` stands before `second` in `a`, and after it in `b`."""
    gap_a = set(_keys(a[first.a + first.size : second.a]))
    gap_b = set(_keys(b[second.b + second.size : first.b]))
    if shared := gap_a & gap_b:
        return "listed" if shared <= COORDINATORS else "pivoted"
    if gap_a or gap_b:
        return "apart" if gap_a and gap_b else "joined"
    return "fronted" if Kind.FUNCTION in (a[first.a].kind, a[second.a].kind) else "adjacent"


def _keys(words: Words) -> list[str]:
    return [word.key for word in words]


def _slots(keys: list[str], terms: set[str]) -> set[tuple[str, str, str]]:
    padded = ["", *keys, ""]
    return {slot for slot in zip(padded, keys, padded[2:], strict=False) if slot[1] in terms}
