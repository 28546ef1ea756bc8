"""How each `tokenizer.ggml.pre` splits text. A file has only this name, and not the rules."""

from __future__ import annotations

from typing import NamedTuple

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each one splits the pieces of the one before."""
    composes: bool = False
    """Whether text is put in NFC first."""
    keeps_words: bool = False
    """Whether a piece that is in the vocabulary is taken without merging."""
    adds_bos: bool = False
    """Where the file does not say."""


_RULES = {
    "llama-bpe llama3 llama-v3 falcon-h1 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), keeps_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), keeps_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_ONE_DIGIT),), composes=True),
    "qwen35": PreTokenizer((_words(_ONE_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "stablelm2": PreTokenizer((_words(_ONE_DIGIT),)),
    "tekken pixtral": PreTokenizer((_cased_words(_ONE_DIGIT),), keeps_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_cased_words(_THREE_DIGITS, _ENDINGS + "?"),), keeps_words=True),
    "gpt-2 phi-2": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact": PreTokenizer((_ONE_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_ONE_DIGIT, _GPT2), composes=True),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _ONE_DIGIT)
    ),
    "deepseek-v3": PreTokenizer(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}
PRE_TOKENIZERS = {name: rules for names, rules in _RULES.items() for name in names.split()}
OF_ARCHITECTURE = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3moe", "qwen3next"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
    "mistral3": "tekken",
}
"""For files that name none, as older ones and some of Ollama's do."""
