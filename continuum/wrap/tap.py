"""Assembles a stream's reply while its bytes go by."""

from __future__ import annotations

import orjson

from continuum.wire.dialect import MALFORMED, Dialect, EventSplitter, StreamError

MAX_UNREAD_CHUNKS = 16
_USAGE = b'"prompt_tokens"'


class Tap:
    """Most chunks are whole events that neither end the stream nor are to be hidden.

    Those are passed on at once, and read in batches, which is cheaper than one by one.
    """

    def __init__(self, dialect: Dialect, hides_usage: bool) -> None:
        self.assembler, self._splitter = dialect.assembler(), EventSplitter()
        self._hides_usage, self._is_sound = hides_usage, True
        self._signs = (*dialect.signs_of_end, _USAGE) if hides_usage else dialect.signs_of_end
        self._unread: list[bytes] = []
        self._may_skim = True
        self.tail = b""
        """The last events, held until the reply is stored: an SDK hangs up on them."""

    @property
    def is_whole(self) -> bool:
        return self._is_sound and self.assembler.has_ended

    def feed(self, chunk: bytes) -> bytes:
        """What may be passed on now. An empty chunk is the end."""
        if self._may_skim and chunk.endswith((b"\n\n", b"\n\r\n")):
            for sign in self._signs:
                if chunk.find(sign) >= 0:  # for bytes, `in` takes twice as long
                    break
            else:
                if len(self._unread) == MAX_UNREAD_CHUNKS:
                    self._catch_up()
                self._unread.append(chunk)
                return chunk
        self._catch_up()
        passed = self._read(chunk)
        self._may_skim = self._splitter.is_empty and not self.assembler.has_ended
        if self.is_whole or not chunk:
            self.tail += passed
            return b""
        return passed

    def take_tail(self) -> bytes:
        tail, self.tail = self.tail, b""
        return tail

    def _catch_up(self) -> None:
        if self._unread:
            self._read(b"".join(self._unread))
            self._unread.clear()
            if not self._splitter.is_empty:  # a spare blank line, which has been passed on
                self._splitter.feed(b"")

    def _read(self, chunk: bytes) -> bytes:
        """The events that it completes, less any that is to be hidden."""
        passed, assembler = [], self.assembler
        for raw, data in self._splitter.feed(chunk):
            try:
                if data and self._is_sound and not assembler.has_ended:
                    assembler.add(data.decode())
                    if self._hides_usage and _USAGE in data and _is_usage_alone(data):
                        continue
            except (StreamError, *MALFORMED):
                self._is_sound = False
            passed.append(raw)
        return b"".join(passed)


def _is_usage_alone(data: bytes) -> bool:
    chunk = orjson.loads(data)
    return bool(chunk.get("usage")) and not chunk.get("choices")
