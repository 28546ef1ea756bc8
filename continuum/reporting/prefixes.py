"""The longest prefix that each of a run of prompts shares with any before it."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left

from xxhash import xxh3_128_digest

from continuum.keys import common_prefix_len
from continuum.reporting.scratch import temporary_database

BLOCK_TOKENS = 256

_SCHEMA = """
CREATE TABLE blocks (parent BLOB, tokens BLOB, expires REAL, PRIMARY KEY (parent, tokens))
WITHOUT ROWID
"""
_HAS = "SELECT 1 FROM blocks WHERE parent = ? AND tokens = ? AND expires >= ?"
_NEIGHBOURS = [
    f"SELECT tokens, expires FROM blocks WHERE parent = ? AND {side} LIMIT 1"
    for side in ("tokens < ? ORDER BY tokens DESC", "tokens > ? ORDER BY tokens")
]
_DROP = "DELETE FROM blocks WHERE parent = ? AND tokens = ?"
_KEEP = """
INSERT INTO blocks VALUES (?, ?, ?)
ON CONFLICT (parent, tokens) DO UPDATE SET expires = max(expires, excluded.expires)
"""


class PrefixTree:
    """Blocks of tokens on disk, each under a digest of its model and of all that comes before."""

    def __init__(self) -> None:
        self._database = temporary_database(self, _SCHEMA)

    def add(
        self, model: str, tokens: array[int], now: float = 0, lifetime: float = math.inf
    ) -> int:
        """How many of its tokens could have been reused: never the last. `now` never falls."""
        blocks, parent = [], xxh3_128_digest(model.encode())
        for at in range(0, len(tokens), BLOCK_TOKENS):
            blocks.append((parent, block := tokens[at : at + BLOCK_TOKENS].tobytes()))
            parent = xxh3_128_digest(parent + block)
        # A block lives at least as long as those below it, so the ones that are here come first.
        execute = self._database.execute
        held = bisect_left(blocks, True, key=lambda b: not execute(_HAS, (*b, now)).fetchone())
        shared = held * BLOCK_TOKENS
        if held < len(blocks):
            shared += self._shared_bytes(*blocks[held], now) // tokens.itemsize
        renewed = blocks[held:] if lifetime == math.inf else blocks
        self._database.executemany(_KEEP, ((*block, now + lifetime) for block in renewed))
        return min(shared, len(tokens) - 1)

    def _shared_bytes(self, parent: bytes, block: bytes, now: float) -> int:
        """In sorted order, the block that shares most with this one lies next to it."""
        most, execute = 0, self._database.execute
        for query in _NEIGHBOURS:
            while (found := execute(query, (parent, block)).fetchone()) and found[1] < now:
                execute(_DROP, (parent, found[0]))
            if found:
                most = max(most, common_prefix_len(block, found[0]))
        return most
