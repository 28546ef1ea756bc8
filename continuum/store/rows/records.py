"""Step records and replies as they are stored: JSON, less what repeats in it."""

from __future__ import annotations

import zlib
from collections.abc import Callable

_DICTIONARY = (
    b'["semantic","veto","["semantic","policy","evicted","expired","sampled","not_needed",'
    b'["prefix_kv","hit","pages for  of  tokens"],["gdn_state","hit","restored at token '
    b'["gdn_state","not_applicable","the model has no recurrent layers"],["memo","hit",""]]'
    b'"served_by":"memo","anthropic:claude-","openai:gpt-","hf:'
    b'[{"node_name":"chat","id":"","model":"","namespace":"","key":"","run":"","started_at":17'
    b',"seconds":0.00,"seconds_saved":0.0,"served_by":"backend","lookups":[["prefix_kv",'
    b'"not_applicable","no model state to look at"],["gdn_state","not_applicable",'
    b'"no model state to look at"],["memo","first_seen",""]],"total_tokens":,"matched_len":0,'
    b'"prefix_hit_len":0,"tokens_saved":0,"tokens_sent":,"output_tokens":,"compute_steps":0,'
    b'"drafted_tokens":0,"accepted_tokens":0,"semantic_similarity":0.0,"semantic_source":""}]'
)
"""Part of the stored format: it must never change."""


_TEXT_START, _TEXT_END = b'{"text":', b',"reasoning":'
_MIN_TEXT_BYTES = 64


def deflate(json: bytes) -> bytes:
    """Records, against the words that all of them have."""
    packer = zlib.compressobj(9 if len(json) < 4096 else 1, zdict=_DICTIONARY)
    return packer.compress(json) + packer.flush()


def inflate(stored: bytes) -> bytes:
    """Format 1 has the JSON itself."""
    is_plain = stored.startswith(b"[")
    return stored if is_plain else zlib.decompressobj(zdict=_DICTIONARY).decompress(stored)


def fold(reply: bytes) -> bytes:
    """A provider's own response repeats the text. A null byte, which no JSON has, stands in."""
    return _replace_behind_text(reply, lambda text: (text, b"\0"))


def unfold(stored: bytes) -> bytes:
    return _replace_behind_text(stored, lambda text: (b"\0", text)) if b"\0" in stored else stored


def _replace_behind_text(reply: bytes, pair: Callable[[bytes], tuple[bytes, bytes]]) -> bytes:
    end = reply.find(_TEXT_END) if reply.startswith(_TEXT_START) else -1
    if end < _MIN_TEXT_BYTES:
        return reply
    return reply[:end] + reply[end:].replace(*pair(reply[len(_TEXT_START) : end]))
