"""Tells a phrase that has only moved from words that have changed roles."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import combinations, pairwise
from typing import NamedTuple

from continuum.tiers.semantic import lexicon
from continuum.tiers.semantic.words import Kind, Word

Words = Sequence[Word]


class Phrase(NamedTuple):
    """A run of words that both questions have: where it starts in each."""

    in_a: int
    in_b: int
    size: int


def order_veto(a: Words, b: Words) -> str | None:
    crossed = [(x, y) for x, y in combinations(_shared_phrases(a, b), 2) if x.in_b > y.in_b]
    for first, second in crossed:
        if _changed_roles(a, b, first, second):
            one, other = (_quote(a[p.in_a : p.in_a + p.size]) for p in (first, second))
            return f"{one} and {other} have changed places"
    if not crossed and _is_passive(a, b) != _is_passive(b, a):
        return "one is passive and the other active, with the terms in the same order"
    rules = (_turned_direction, _taken_slot, _regrouped_name, _added_modifier)
    return next((found for rule in rules if (found := rule(a, b) or rule(b, a))), None)


def _shared_phrases(a: Words, b: Words) -> list[Phrase]:
    """Taken longest first, wherever they stand; returned in the order of `a`."""
    left: list[object] = [word.key for word in a]
    right: list[object] = [word.key for word in b]
    phrases = []
    while (match := SequenceMatcher(None, left, right, False).find_longest_match()).size:
        if _has_term(a[match.a : match.a + match.size]):
            phrases.append(Phrase(*match))
        left[match.a : match.a + match.size] = [0] * match.size
        right[match.b : match.b + match.size] = [1] * match.size
    return sorted(phrases)


def _changed_roles(a: Words, b: Words, first: Phrase, second: Phrase) -> bool:
    """`first` stands before `second` in `a`, and after it in `b`."""
    one, other = (a[p.in_a : p.in_a + p.size] for p in (first, second))
    gap_a = a[first.in_a + first.size : second.in_a]
    gap_b = b[second.in_b + second.size : first.in_b]
    keys_a, keys_b = {word.key for word in gap_a}, {word.key for word in gap_b}
    if one[-1].kind is other[0].kind is Kind.NUMBER and not keys_a - lexicon.COORDINATORS:
        return True
    if _is_adjunct(one) and _is_adjunct(other) and one[0].key != other[0].key:
        return False  # each carries its role with it
    if pivots := (keys_a & keys_b) - lexicon.COORDINATORS:
        return not (pivots == {"in"} and _is_year(one) != _is_year(other))
    if gap_a and gap_b and one[0].kind is other[0].kind and len(one) == len(other) == 1:
        return not keys_a & keys_b & lexicon.COORDINATORS  # "X for Y" and "Y instead of X"
    if gap_a or gap_b:
        return _has_term(gap_a) and _has_term(gap_b)
    lead_a, lead_b = a[first.in_a - 1 : first.in_a], b[second.in_b - 1 : second.in_b]
    if ("it" in _keys(lead_a)) != ("it" in _keys(lead_b)):
        return False  # "is it safe to eat X" and "is X safe to eat"
    return not (_is_mobile(one) or _is_mobile(other))


def _keys(words: Words) -> list[str]:
    return [word.key for word in words]


def _has_term(words: Words) -> bool:
    return any(word.kind is not Kind.FUNCTION for word in words)


def _is_year(phrase: Words) -> bool:
    return len(phrase) == 1 and phrase[0].kind is Kind.NUMBER and len(phrase[0].key) == 4


def _is_adjunct(phrase: Words) -> bool:
    return phrase[0].key in lexicon.PREPOSITIONS - {"of"} and phrase[-1].kind is not Kind.FUNCTION


def _is_mobile(phrase: Words) -> bool:
    """A clause, a prepositional phrase or an adverb keeps its role wherever it stands."""
    head = phrase[0].text.lower()
    if len(phrase) == 1 and (head in lexicon.PLACES or _is_year(phrase)):
        return True  # "River Jordan" and "Jordan River"
    is_adverb = len(phrase) == 1 and (head.endswith("ly") or head in lexicon.ADVERBS)
    is_led = phrase[0].kind is Kind.FUNCTION and head not in lexicon.COORDINATORS
    return is_led or (is_adverb and head != "only")


def _is_passive(words: Words, others: Words) -> bool:
    """Whether it has a "caused by" that the other question has no "by" for."""
    return _keys(words).count("by") > _keys(others).count("by") and any(
        word.key == "by" and verb.text.endswith(("ed", "n", "t")) for verb, word in pairwise(words)
    )


def _turned_direction(a: Words, b: Words) -> str | None:
    """ "To A from B" against "from A to B", in which no term moves."""
    turned = (_objects("to", a) - _objects("to", b)) & _objects("from", b)
    return f"the direction differs at {min(turned)!r}" if turned else None


def _objects(preposition: str, words: Words) -> set[str]:
    objects, is_open = set(), False
    for word in words:
        if is_open and word.kind is not Kind.FUNCTION:
            objects.add(word.key)
        is_open = word.key == preposition or (is_open and word.kind is Kind.FUNCTION)
    return objects


def _slots(words: Words) -> set[tuple[str, str, str]]:
    keys = ["", *_keys(words), ""]
    return set(zip(keys, keys[1:], keys[2:], strict=False))


def _taken_slot(a: Words, b: Words) -> str | None:
    """A term that has left its place for that of another, between the same two neighbours."""
    terms = {word.key: word.text for word in a if word.kind is not Kind.FUNCTION}
    vacated = _slots(a) - _slots(b)
    for before, term, after in sorted(_slots(b) - _slots(a)):
        for other in terms if term in terms else ():
            if (before, other, after) in vacated and not _are_listed(term, other, a, b):
                return f"{terms[term]!r} has taken the place of {terms[other]!r}"
    return None


def _are_listed(x: str, y: str, a: Words, b: Words) -> bool:
    """Whether one has "X and Y" and the other "Y and X"."""
    return any(
        (first, joint, last) in _slots(a) and (last, joint, first) in _slots(b)
        for first, last in ((x, y), (y, x))
        for joint in lexicon.COORDINATORS
    )


def _name_pairs(words: Words) -> list[tuple[Word, Word]]:
    return [(x, y) for x, y in pairwise(words) if x.kind is y.kind is Kind.NAME and y.is_joined]


def _regrouped_name(a: Words, b: Words) -> str | None:
    """A word that has left one name for another."""
    in_a, in_b = ({frozenset(pair) for pair in pairwise(_keys(words))} for words in (a, b))
    regrouped = {w.key for pair in _name_pairs(b) if set(_keys(pair)) not in in_a for w in pair}
    for x, y in _name_pairs(a):
        if {x.key, y.key} not in in_b and {x.key, y.key} & regrouped:
            return f"only one has the name {_quote([x, y])}"
    return None


def _added_modifier(a: Words, b: Words) -> str | None:
    """A word put before a bare term narrows it ("side effects"); entailment may overlook that."""
    theirs, adjacent = set(_keys(b)), set(pairwise(_keys(b)))
    for before, word, term in zip(a, a[1:], a[2:], strict=False):
        is_new = word.kind is Kind.CONTENT and word.key not in theirs
        is_first = not (_has_term([before]) and word.is_joined)
        modifies = is_first and term.kind is Kind.CONTENT and term.is_joined
        if is_new and modifies and (before.key, term.key) in adjacent:
            return f"only one has {_quote([word, term])}"
    return None


def _quote(phrase: Words) -> str:
    return repr(" ".join(word.text for word in phrase[:4]))
