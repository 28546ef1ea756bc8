"""Reads a question as words, with the spellings that change nothing made equal."""

from __future__ import annotations

import enum
import re
import unicodedata
from typing import NamedTuple

from continuum.tiers.semantic import lexicon


class Kind(enum.Enum):
    FUNCTION = "word"
    CONTENT = "term"
    NAME = "name"
    NUMBER = "number"
    MEASURE = "unit or date"
    IDENTIFIER = "identifier"
    OPERATOR = "operator"
    NEGATION = "negation"


class Word(NamedTuple):
    key: str
    """Equal for two words that are the same."""
    kind: Kind
    text: str


_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        ("[\u2018\u2019]", "'"),
        (r"(?<=\d) (?:--|\u2013) (?=\d)", " - "),
        (r"\bcannot\b", "can not"),
        (r"\b(\w+)n't\b", lambda m: f"{lexicon.NEGATED_VERBS.get(m[1].lower(), m[1])} not"),
        (r"\b(what|who|where|when|how|why|it|that|there)'s\b", r"\1 is"),
        (r"(?<=[\w ])'(m|re|ve|ll|d|s)\b", lambda m: f" {lexicon.CONTRACTIONS[m[1].lower()]}"),
        (r"(?<=\d),(?=\d{3}\b)", ""),
        (r"(?<=\d) ?([ap])\.?m\b\.?", lambda m: f" {m[1].lower()}_m"),
        (r"(?:° ?|(?<=\d)|(?<=degrees )|(?<=\d ))(?-i:C)\b|° ?c\b", " celsius"),
        (r"(?:° ?|(?<=\d)|(?<=degrees )|(?<=\d ))(?-i:F)\b|° ?f\b", " fahrenheit"),
        (r"\bdegrees? +(?=celsius|fahrenheit)", ""),
        (r"\b(\d+(?:\.\d+)?)-?([a-z]+)\b", lambda m: _split_unit(m)),
        (r"\$(\d+(?:\.\d+)?)", r"\1 $"),
    )
]
_TOKEN = re.compile(
    r"""(?<![\w)])[-.]\d[\w.]*(?<!\.)      # a negative number, a bare decimal
    | (?<![\w-])(?:--?|\.)[^\W\d][\w-]*    # a flag, a dotfile
    | \w+(?:(?:[./\\:@]+|(?<=\d)-|-(?=\d))\w+)*
    | (?<=\d)! | !=+ | (?<=\b\w\ )-(?=\ \w\b) | (?<=\d\ )-(?=\ \d)
    | (?<=\w)--(?!\w) | (?<![.\w])\.\.(?!\.)
    | [:;!?](?=[\w\[\]({$]) | (?<=\[): | (?<=[*+])\?(?!$)   # punctuation that is code
    | [()] | [^\w\s.,;:!?'"`()\u201c\u201d\u2013\u2014-]+""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"(-?\d*\.?\d+)(?:st|nd|rd|th)?")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ies|ied|ing|ed|es|(?<!s)s|e|y)$")


def _split_unit(match: re.Match[str]) -> str:
    is_unit = match[2].lower().removesuffix("s") in lexicon.MEASURES or "-" in match[0]
    return f"{match[1]} {match[2]}" if is_unit else match[0]


def _word(text: str, starts_sentence: bool) -> Word:
    lower = lexicon.VARIANTS.get(text.lower(), text.lower())
    if number := _NUMBER.fullmatch(lower):
        return Word(number[1], Kind.NUMBER, text)
    if (value := lexicon.NUMBERS.get(lower, lexicon.ORDINALS.get(lower))) is not None:
        return Word(str(value), Kind.NUMBER, text)
    is_cased_unit = len(text) == 2 and text[0].isupper() and text[1] == "b"  # Mb is not MB
    unit = lexicon.MEASURES.get(lower) or lexicon.MEASURES.get(lower.removesuffix("s"))
    if unit:
        return Word(text if is_cased_unit else unit, Kind.MEASURE, text)
    if lower in lexicon.NEGATIONS:
        return Word("not", Kind.NEGATION, text)
    if not any(map(str.isalnum, lower)):
        return Word(lower, Kind.OPERATOR, text)
    if not lower.isalpha():
        return Word(text, Kind.IDENTIFIER, text)
    is_name = text != "I" and (
        text[1:] != text[1:].lower() or not (starts_sentence or text.islower())
    )
    if lower in lexicon.FUNCTION_WORDS and not (
        is_name and text in ("May", text.upper()) and lower != "ok"
    ):
        return Word(lower, Kind.FUNCTION, text)
    if is_name or len(lower) == 1:
        return Word(_SUFFIX.sub("", lower), Kind.NAME, text)
    return Word(_SUFFIX.sub("", lower), Kind.CONTENT, text)


def words_of(text: str) -> list[Word]:
    """Articles and the punctuation of prose are left out."""
    text = unicodedata.normalize("NFC", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    words: list[Word] = []
    for match in _TOKEN.finditer(text):
        before = text[: match.start()].rstrip(" \t\"'`\u201c(")[-1:]
        word = _word(match[0], before in ".!?:\n")
        last = words[-1] if words else word
        if word.kind is Kind.FUNCTION and word.key in lexicon.ARTICLES:
            continue
        if words and last.text.lower().endswith("ty") and _are_numbers(last, word):
            words[-1] = last._replace(key=str(int(last.key) + int(word.key)))  # twenty-one
        elif word.key in lexicon.MONTHS and last.kind is Kind.NUMBER and len(last.key) <= 2:
            words.insert(-1, word)  # 3 May is May 3
        else:
            words.append(word)
    if len(words) == 1 and words[0].kind is Kind.CONTENT and words[0].text.istitle():
        return [words[0]._replace(kind=Kind.NAME)]  # a template's variable, rather than a sentence
    has_formula = re.search(r"\w\(|[-+*/^=<>|&] ?\(|\) ?[-+*/^=<>|&]", text)
    return words if has_formula else [word for word in words if word.key not in ("(", ")")]


def _are_numbers(tens: Word, ones: Word) -> bool:
    return tens.kind is ones.kind is Kind.NUMBER and ones.text.isalpha() and len(ones.key) == 1
