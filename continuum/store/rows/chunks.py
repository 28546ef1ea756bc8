"""Cuts a request or its token ids into pieces, so that those which recur can be stored once.

Every cut depends only on the bytes around it, and so does the grouping of pieces into a tree. An
edit anywhere, or a turn added or dropped, therefore makes new only the pieces that it touches and
one path of groups. Any cutting reads back alike: these rules are no part of the stored format.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

from continuum.keys import digest

KEY_BYTES = 16
MIN_SHARED_BYTES = 256
"""Anything shorter stays in its row, where it takes less than its pieces would."""

_TAG, _LENGTH_BYTES = b"\0\xfe", 5
REFERENCE_BYTES = len(_TAG) + KEY_BYTES + _LENGTH_BYTES

_NEXT_OBJECT, _OPTIONS = b'},{"', b'}],"options":{'
_MIN_OBJECT_BYTES = 64
_MEAN_GROUP, _MAX_GROUP = 4, 32


class _Runs(NamedTuple):
    """Bytes are mapped to a few symbols at random, and a run ends where they spell `anchor`."""

    symbols: bytes
    anchor: bytes
    min_bytes: int
    max_bytes: int

    def cut(self, data: bytes) -> Iterator[bytes]:
        spelled, start = data.translate(self.symbols) if len(data) > self.min_bytes else b"", 0
        while start < len(data):
            found = spelled.find(self.anchor, start + self.min_bytes, start + self.max_bytes)
            end = start + self.max_bytes if found < 0 else found
            yield data[start:end]
            start = end


_TEXT = _Runs(
    bytes(sha256(bytes([n])).digest()[0] % 4 for n in range(256)), b"\0\1\2\3\1", 512, 16384
)
_IDS = _Runs(bytes(n % 29 == 28 for n in range(256)), b"\1", 128, 4096)


class Piece(NamedTuple):
    is_group: bool
    data: bytes
    """For a group, the keys of its members."""

    @property
    def members(self) -> list[bytes]:
        data = self.data if self.is_group else b""
        return [data[at : at + KEY_BYTES] for at in range(0, len(data), KEY_BYTES)]


class Reference(NamedTuple):
    """What a row holds in place of its text. No JSON starts as it does."""

    root: bytes
    length: int

    @classmethod
    def read(cls, value: object) -> Reference | None:
        if isinstance(value, bytes) and len(value) == REFERENCE_BYTES and value.startswith(_TAG):
            return cls(value[len(_TAG) : -_LENGTH_BYTES], int.from_bytes(value[-_LENGTH_BYTES:]))
        return None

    def pack(self) -> bytes:
        return _TAG + self.root + self.length.to_bytes(_LENGTH_BYTES)


class Tree:
    """The pieces of one value, by key. A key covers the namespace, so that none is shared."""

    def __init__(self, namespace: str, value: bytes) -> None:
        self.namespace, self._salt = namespace, digest(namespace)
        self.pieces: dict[bytes, Piece] = {}
        if value.startswith(b"{"):
            # The options lie behind the messages, and must not be grouped with the newest of them.
            at = value.rfind(_OPTIONS) % (len(value) + 1)
            tops = self._grow(_objects(value[:at]))
            if options := self._grow(_objects(value[at:])):
                tops.append(self._group(options))
        else:
            tops = self._grow(_IDS.cut(value))
        self.reference = Reference(self._group(tops), len(value))

    def _add(self, piece: Piece) -> bytes:
        key = sha256(self._salt + bytes([piece.is_group]) + piece.data).digest()[:KEY_BYTES]
        self.pieces[key] = piece
        return key

    def _group(self, keys: list[bytes]) -> bytes:
        return keys[0] if len(keys) == 1 else self._add(Piece(True, b"".join(keys)))

    def _grow(self, parts: Iterable[bytes]) -> list[bytes]:
        """Groups level by level, and returns what is left over at the end of each, in order."""
        level, tops = [self._add(Piece(False, part)) for part in parts], list[bytes]()
        while level:
            groups, members = [], []
            for key in level:
                members.append(key)
                if len(members) >= (2 if key[0] % (_MEAN_GROUP - 1) == 0 else _MAX_GROUP):
                    groups.append(self._group(members))
                    members = []
            level, tops = groups, members + tops
        return tops


def _objects(json: bytes) -> Iterator[bytes]:
    """The messages, content parts and tools. Long ones, such as documents and images, in runs."""
    start = 0
    while start < len(json):
        end = json.find(_NEXT_OBJECT, start + _MIN_OBJECT_BYTES) % (len(json) + 1)
        yield from _TEXT.cut(json[start:end]) if end - start > 2048 else [json[start:end]]
        start = end
