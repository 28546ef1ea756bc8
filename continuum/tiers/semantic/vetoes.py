"""Differences in what must be exact, which no score may outweigh."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from continuum.tiers.semantic import lexicon
from continuum.tiers.semantic.words import Kind, Word, words_of

_COUNTED = (Kind.NUMBER, Kind.OPERATOR, Kind.NEGATION, Kind.IDENTIFIER)
_PROSE = {Kind.FUNCTION, Kind.CONTENT, Kind.NEGATION}
_LITERAL = re.compile(
    r"""```(.+?)``` | (?<!`)`([^`]+)`(?!`) | "([^"]+)" | \u201c([^\u201d]+)\u201d
    | (?<![\w'])'(?!s\b)(\w[^\n]*?)'(?![\w']) | (?<=\w):\s+(.+) | ^([ \t]+\S[^\n]*)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)


def veto(stored: str, asked: str, is_known: Callable[[str], bool]) -> str | None:
    """Why the two differ, if a rule says so. `is_known` tells the words of a model's vocabulary."""
    a, b = words_of(stored), words_of(asked)
    only_a, only_b = _own(a, b), _own(b, a)
    return (
        _language_veto(a, only_a, is_known)
        or _language_veto(b, only_b, is_known)
        or _literal_veto(stored, asked)
        or _literal_veto(asked, stored)
        or _count_veto(a, b)
        or _term_veto(only_a, only_b, is_known)
        or _term_veto(only_b, only_a, is_known)
        or _formula_veto(a, b)
    )


def replaces_terms(stored: str, asked: str) -> bool:
    """Whether each has a term that the other lacks."""
    a, b = words_of(stored), words_of(asked)
    return all(any(word.kind is Kind.CONTENT for word in own) for own in (_own(a, b), _own(b, a)))


def replaces_one_word(stored: str, asked: str) -> bool:
    """Whether the two are the same but for a single word."""
    a, b = words_of(stored), words_of(asked)
    return len(a) == len(b) and sum(x.key != y.key for x, y in zip(a, b, strict=True)) == 1


def _own(words: Sequence[Word], others: Sequence[Word]) -> list[Word]:
    """The words that the other question has fewer of."""
    surplus = Counter(word.key for word in words) - Counter(word.key for word in others)
    theirs = {word.key for word in others}
    return [
        word
        for word in words
        if word.key in surplus and (word.kind is Kind.FUNCTION or word.key not in theirs)
    ]


def _language_veto(
    words: Sequence[Word], own: Sequence[Word], is_known: Callable[[str], bool]
) -> str | None:
    """An English question may hold words of any language, if the other holds the same."""
    plain = [word.text.lower() for word in words if word.kind is not Kind.NAME]
    num_english = sum(word in lexicon.FUNCTION_WORDS for word in plain)
    num_foreign = sum(word in lexicon.FOREIGN_WORDS or not _is_latin(word) for word in plain)
    num_unknown = sum(word.isalpha() and not is_known(word) for word in plain)
    is_english = num_english > num_foreign or not (num_foreign or 4 * num_unknown > len(plain))
    if not is_english or 2 * num_unknown > len(plain) or not all(_is_latin(w.text) for w in own):
        return "the verifier knows only English"
    return None


def _is_latin(text: str) -> bool:
    return all("LATIN" in unicodedata.name(letter, "") for letter in text if letter.isalpha())


def _literal_veto(text: str, other: str) -> str | None:
    """What is quoted, indented or given after a colon is material to work on, not a wording."""
    for match in _LITERAL.finditer(text):
        literal = match[match.lastindex or 0].rstrip().removesuffix(".")
        start = r"(?<![ \t])" if literal[:1].isspace() else r"(?<!\w)"
        if not re.search(rf"{start}{re.escape(literal)}(?!\w)", other):
            return f"only one has the literal text {literal[:40]!r}"
    return None


def _count_veto(a: Sequence[Word], b: Sequence[Word]) -> str | None:
    for one, other in ((a, b), (b, a)):
        surplus = Counter(word.key for word in one) - Counter(word.key for word in other)
        for word in one:
            if word.kind in _COUNTED and word.key in surplus:
                return f"they differ in the {word.kind.value} {word.text!r}"
    return None


def _term_veto(
    own: Sequence[Word], theirs: Sequence[Word], is_known: Callable[[str], bool]
) -> str | None:
    """A model cannot be trusted to tell names apart, nor words that it has to spell out."""
    for word in own:
        text = word.text.lower()
        if word.kind in (Kind.NAME, Kind.MEASURE):
            return f"they differ in the {word.kind.value} {word.text!r}"
        if word.kind is Kind.CONTENT and not is_known(text):
            meant = (other.text.lower() for other in theirs if other.kind is not Kind.NAME)
            if not any(is_known(other) and _is_typo(text, other) for other in meant):
                return f"they differ in the rare word {word.text!r}"
    return None


def _is_typo(typed: str, meant: str) -> bool:
    """One letter dropped or doubled, or two swapped; never the first."""
    slips = (
        slip
        for i in range(1, len(meant))
        for slip in (
            meant[:i] + meant[i + 1 :],
            meant[: i + 1] + meant[i:],
            meant[:i] + meant[i + 1 : i + 2] + meant[i] + meant[i + 2 :],
        )
    )
    return typed in slips


def _formula_veto(a: Sequence[Word], b: Sequence[Word]) -> str | None:
    if moved := _joints(a) ^ _joints(b):
        return f"their formulas differ at {' '.join(min(moved))!r}"
    return None


def _joints(words: Sequence[Word]) -> set[tuple[str, str]]:
    """Each operator with an operand or another operator beside it."""
    kinds = ((x, y, {x.kind, y.kind}) for x, y in pairwise(words))
    return {(x.key, y.key) for x, y, both in kinds if Kind.OPERATOR in both and not both & _PROSE}
