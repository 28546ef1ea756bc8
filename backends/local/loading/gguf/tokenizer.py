"""Rebuilds a model's own tokenizer, with its chat template, from a file's vocabulary."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from continuum.backends.local.loading.gguf.header import Header, Malformed
from continuum.backends.local.loading.gguf.pre_tokenizers import OF_ARCHITECTURE, PRE_TOKENIZERS
from continuum.errors import describe

_SPACE = "\u2581"
_MARKERS = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_TURN_ENDS = {
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
"""A file has one EOS where generation_config.json had several, so the rest are known by name."""


def marker_ids(header: Header, wanted: Collection[str]) -> dict[str, int]:
    """Of those that are added tokens in this vocabulary."""
    tokens = header.items("tokenizer.ggml.tokens", str, [])
    kinds = header.items("tokenizer.ggml.token_type", int, [])
    return {
        token: n
        for n, (token, kind) in enumerate(zip(tokens, kinds, strict=False))
        if token in wanted and kind in _MARKERS
    }


def eos_ids(header: Header) -> frozenset[int]:
    found = marker_ids(header, _TURN_ENDS)
    if "<|return|>" in found:  # in gpt-oss, <|end|> ends a message but not the turn
        found.pop("<|end|>", None)
    named = (_token_id(header, name) for name in ("eos", "eot", "eom"))
    listed = header.items("tokenizer.ggml.eos_token_ids", int, [])  # Ollama's
    return frozenset(n for n in (*found.values(), *named, *listed) if n is not None)


def read_tokenizer(header: Header) -> Any:
    """None if the file has no vocabulary."""
    if (model := header.get("tokenizer.ggml.model", str, "none")) in ("none", "no_vocab"):
        return None
    if model not in _MODELS:
        raise Malformed(f"has a tokenizer of the kind {model!r:.40}, which is not supported")
    tokens = header.items("tokenizer.ggml.tokens", str)
    kinds = header.items("tokenizer.ggml.token_type", int, [TokenType.NORMAL.value] * len(tokens))
    if len(kinds) != len(tokens):
        raise Malformed(f"has {len(tokens)} tokens, but the types of {len(kinds)}")
    if model != "gpt2":  # the converter spells out Gemma's runs of spaces
        tokens = [token if token.strip(" ") else _SPACE * len(token) for token in tokens]
    try:
        core, adds_bos = _MODELS[model](header, tokens, kinds)
    except Malformed:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        raise Malformed(f"has a vocabulary that is not valid: {describe(error):.200}") from error
    ids = {name: _token_id(header, name) for name in ("bos", "eos", "unknown", "padding")}
    adds = {"bos": adds_bos, "eos": False}
    around = {
        name: n
        for name, default in adds.items()
        if header.get(f"tokenizer.ggml.add_{name}_token", bool, default)
        and (n := ids[name]) is not None
    }
    core.post_processor = TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name in ("$A", *around)],
        special_tokens=list(around.items()),
    )
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_chat_template(header),
        clean_up_tokenization_spaces=False,
        **{roles[name]: tokens[n] for name, n in ids.items() if n is not None},
    )


def _token_id(header: Header, name: str) -> int | None:
    token = header.get(f"tokenizer.ggml.{name}_token_id", int, -1)
    return token if 0 <= token < len(header.items("tokenizer.ggml.tokens", str, [])) else None


def _chat_template(header: Header) -> str | dict[str, str] | None:
    default = header.get("tokenizer.chat_template", str, "")
    if for_tools := header.get("tokenizer.chat_template.tool_use", str, ""):
        return {"default": default or for_tools, "tool_use": for_tools}
    return default or None


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    """Of two equal tokens, the first is the one that text gets."""
    return dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))


def _merges(header: Header) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in header.items("tokenizer.ggml.merges", str, []))
    return [(left, right) for left, _, right in pairs]


def _add_markers(
    core: Tokenizer, tokens: list[str], kinds: list[int], *, is_phi3: bool = False
) -> None:
    """Phi-3's own markers take the white space after them, which its file does not say."""
    core.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in _MARKERS
        ]
    )


def _byte_level(header: Header, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        is_llama3 = tokens[128009:128010] == ["<|eot_id|>"]
        name = "llama-bpe" if is_llama3 else OF_ARCHITECTURE.get(header.architecture, name)
    if (rules := PRE_TOKENIZERS.get(name)) is None:
        raise Malformed(
            f"has the pre-tokenizer {name!r:.40}, whose rules are not known, so its token ids "
            f"could be wrong; those known are {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    core = Tokenizer(BPE(_vocabulary(tokens), _merges(header), ignore_merges=rules.keeps_words))
    if rules.composes:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    core.decoder = decoders.ByteLevel()
    _add_markers(core, tokens, kinds)
    return core, rules.adds_bos


def _merges_by_score(header: Header, tokens: list[str], kinds: list[int]) -> list[tuple[str, str]]:
    scores = header.items("tokenizer.ggml.scores", float, [0.0] * len(tokens))
    listed = list(zip(tokens, scores, kinds, strict=True))
    pieces = {token: score for token, score, kind in listed if kind == TokenType.NORMAL}
    ids = _vocabulary(tokens)
    if len(set(pieces.values())) == 1:  # converted from tokenizer.json, which has no scores
        pieces = {token: -ids[token] for token in pieces}
    # Gemma's runs of spaces are added tokens, which SentencePiece finds before any other.
    runs = (token for token, _, kind in listed if kind in _MARKERS and not token.strip(_SPACE))
    pieces |= dict.fromkeys(runs, math.inf)
    merges: list[tuple[str, str]] = generate_merges({token: ids[token] for token in pieces}, pieces)
    return merges


def _sentencepiece(header: Header, tokens: list[str], kinds: list[int]) -> tuple[Tokenizer, bool]:
    merges = _merges(header) or _merges_by_score(header, tokens, kinds)
    unknown = tokens[kinds.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in kinds else None
    core = Tokenizer(
        BPE(_vocabulary(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    core.normalizer = spaces = normalizers.Replace(" ", _SPACE)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    is_phi3 = header.architecture == "phi3"
    if header.get("tokenizer.ggml.add_space_prefix", bool, "gemma" not in header.architecture):
        steps.append(decoders.Strip(" ", left=1))
        if is_phi3:  # after each marker too
            core.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces])
        else:
            # In two steps, since one would add no space to a text that begins with one.
            prefix = pre_tokenizers.Metaspace(" ", "first", split=False)
            spelt = pre_tokenizers.Metaspace(_SPACE, "never", split=False)
            core.pre_tokenizer = pre_tokenizers.Sequence([prefix, spelt])
    core.decoder = decoders.Sequence(steps)
    _add_markers(core, tokens, kinds, is_phi3=is_phi3)
    return core, True


_MODELS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}
