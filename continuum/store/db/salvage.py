"""Saves every row of a damaged SQLite file that passes its checksum.

SQLite reaches rows through the header, the schema and the inner pages, and gives up if any of them
is broken. This reads each leaf page by itself, as https://sqlite.org/fileformat2.html lays it out.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from sqlalchemy import Connection, Table, insert
from sqlalchemy.exc import IntegrityError

from continuum.store.db import opening
from continuum.store.db.connections import SqliteChannel
from continuum.store.schema import PAGE_BYTES, is_intact, metadata

_NOT_LEAVES = (0, 2, 5, 10)
_INTEGER_BYTES = (0, 1, 2, 3, 4, 6, 8)
_FRAME_HEADER = struct.Struct(">II8s8x")


def rebuild(path: Path) -> Path:
    """In its turn, puts a sound file in the place of this one. Returns where that is kept."""
    with opening.drafting(path) as draft:
        opening.create(draft)
        with closing(SqliteChannel(draft)) as target, target.transaction() as connection:
            for table, row in _rows(path):
                _insert(connection, table, row)
        name = f"{path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"
        names = (path.with_name(name + "+" * number) for number in count())
        aside = next(name for name in names if not name.exists())
        opening.put_in_place(draft, path, aside)
    return aside


def kept_aside(path: Path) -> list[Path]:
    prefix = f"{path.name}.damaged-"
    return sorted(file for file in path.parent.iterdir() if file.name.startswith(prefix))


def _insert(connection: Connection, table: Table, row: dict[str, Any]) -> None:
    for values in (row, {name: value for name, value in row.items() if name != "id"}):
        with suppress(IntegrityError):  # its number has no checksum, and may now be another's
            connection.execute(insert(table), values)
            return


def _rows(path: Path) -> Iterator[tuple[Table, dict[str, Any]]]:
    with ExitStack() as files:
        file, log_path = files.enter_context(path.open("rb")), Path(f"{path}-wal")
        log = files.enter_context(log_path.open("rb")) if log_path.exists() else BytesIO()
        # The header may be lost, so the pages have the size at which most rows can be read.
        ways = [_Pages(file, log, size_bytes) for size_bytes in (PAGE_BYTES, 2048)]
        pages = max(ways, key=lambda way: sum(1 for _ in _intact(way, (1 << 20) // way.size_bytes)))
        yield from _intact(pages, pages.count)


def _intact(pages: _Pages, last: int) -> Iterator[tuple[Table, dict[str, Any]]]:
    tables = metadata.sorted_tables
    for number in range(2, min(last, pages.count) + 1):
        for rowid, values in pages.records(number):
            for table in tables:
                if (row := _as_row(table, rowid, values)) and is_intact(table, row):
                    yield table, row


def _as_row(table: Table, rowid: int, values: list[Any]) -> dict[str, Any] | None:
    if len(values) != len(table.c):
        return None
    row = {}
    for column, value in zip(table.c, values, strict=True):
        kind = column.type.python_type
        if kind is float and isinstance(value, int):  # as SQLite stores a whole number
            value = float(value)
        if not column.info["sealed"] and (type(value) is not kind or value != value):
            value = kind()
        row[column.name] = rowid % 2**62 if column.name == "id" else value
    return row


class _Pages:
    """The file, under the pages of its log's committed transactions."""

    def __init__(self, file: BinaryIO, log: BinaryIO, size_bytes: int) -> None:
        self._file, self._log, self.size_bytes = file, log, size_bytes
        log.seek(0)
        self.count = -(-file.seek(0, 2) // self.size_bytes)
        self._logged: dict[int, int] = {}
        salt, uncommitted = log.read(32)[16:24], {}
        while len(frame := log.read(_FRAME_HEADER.size + self.size_bytes)) > self.size_bytes:
            number, count_at_commit, own_salt = _FRAME_HEADER.unpack_from(frame.ljust(32))
            if own_salt == salt:
                uncommitted[number] = log.tell() - len(frame) + _FRAME_HEADER.size
                if count_at_commit:
                    self._logged |= uncommitted
                    self.count, uncommitted = count_at_commit, {}
        self.count = min(self.count, (file.tell() + log.tell()) // self.size_bytes + 1)

    def _page(self, number: int) -> bytes:
        source = self._log if number in self._logged else self._file
        source.seek(self._logged.get(number, (number - 1) * self.size_bytes))
        return source.read(self.size_bytes).ljust(self.size_bytes, b"\0")

    def records(self, number: int) -> Iterator[tuple[int, list[Any]]]:
        page = self._page(number)
        if page[0] not in _NOT_LEAVES:
            num_cells = min(int.from_bytes(page[3:5]), self.size_bytes // 4)
            for start in struct.unpack_from(f">{num_cells}H", page, 8):
                with suppress(IndexError, ValueError, struct.error):
                    size, at = _varint(page, start)
                    rowid, at = _varint(page, at)
                    yield rowid, _values(self._payload(page, at, size))

    def _payload(self, page: bytes, at: int, size: int) -> bytes:
        most, least = self.size_bytes - 35, (self.size_bytes - 12) * 32 // 255 - 23
        if size <= most:
            return page[at : at + size]
        here = least + (size - least) % (self.size_bytes - 4)
        here = here if here <= most else least
        payload, seen = bytearray(page[at : at + here]), set()
        following = int.from_bytes(page[at + here : at + here + 4])
        while len(payload) < size and 1 < following <= self.count and following not in seen:
            seen.add(following)
            overflow = self._page(following)
            payload += overflow[4:]
            following = int.from_bytes(overflow[:4])
        return bytes(payload[:size])


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    return value << 8 | data[at + 8], at + 9


def _values(record: bytes) -> list[Any]:
    header_bytes, at = _varint(record, 0)
    values, start = list[Any](), header_bytes
    while at < header_bytes:
        kind, at = _varint(record, at)
        size = (kind - 12) // 2 if kind >= 12 else (*_INTEGER_BYTES, 8, 0, 0)[kind]
        data, start = record[start : start + size], start + size
        if kind >= 12:
            values.append(data.decode() if kind % 2 else data)
        elif kind == 7:
            values.append(struct.unpack(">d", data)[0])
        else:
            values.append({0: None, 8: 0, 9: 1}.get(kind, int.from_bytes(data, signed=True)))
    return values
