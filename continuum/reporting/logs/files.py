"""Opens a log as people save it, and gives its entries one at a time."""

from __future__ import annotations

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from continuum.errors import InvalidRequest

MAX_ENTRY_CHARS = 8 * 2**20
MAX_DEPTH = 64
BLANK = " \t\r\n\ufeff\x1a"  # joined files carry their byte-order marks; DOS ends with ^Z

Entries = Iterator[tuple[int, dict[str, Any]]]
"""Each with the number of the line on which it starts."""

_CHUNK_CHARS = 2**16
_LISTS = frozenset(
    {"requests", "interactions", "data", "spans", "instrumentationLibrarySpans"}
    | {"resourceSpans", "scopeSpans", "resource_spans", "scope_spans"}
)
"""An object with one of these fields only holds entries, and may be of any length."""
_PROMPTS = frozenset({"messages", "input", "conversations", "type"})
_BLANKS, _SEPARATORS = re.compile(f"[{BLANK}]*"), re.compile(f"[{BLANK},]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_decoder = json.JSONDecoder(parse_constant=_no_constant)


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


@contextmanager
def opened(path: str) -> Iterator[tuple[bytes, IO[str]]]:
    """The first bytes, and the text. "-" is standard input. Errors get the file's name."""
    try:
        with ExitStack() as stack:
            binary: Any = (
                sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            )
            binary = binary if hasattr(binary, "peek") else io.BufferedReader(binary)
            if binary.peek(2)[:2] == b"\x1f\x8b":
                binary = stack.enter_context(gzip.GzipFile(fileobj=binary))
            head = binary.peek(4096)[:4096]
            encoding = json.detect_encoding(head[:4])
            yield head, io.TextIOWrapper(binary, encoding, errors="surrogateescape")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    except InvalidRequest as error:
        raise InvalidRequest(f"{name_of(path)}, {error}") from None


def read_objects(path: str) -> Entries:
    with opened(path) as (_, file):
        yield from JsonScanner(file).entries()


class JsonScanner:
    """JSON Lines, arrays, or objects one after another, with one entry in memory at a time."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at, self._has_ended = file, "", 0, False
        self._line, self._column = 1, 1
        self._num_chars = 0
        """How many have been passed."""

    def entries(self) -> Entries:
        while first := self._peek(_SEPARATORS):
            yield from self._array(0) if first == "[" else self._entry(0)

    def _array(self, depth: int) -> Entries:
        self._pass(self._at + 1)
        while (first := self._peek(_SEPARATORS)) != "]":
            if not first:
                raise InvalidRequest(
                    f"line {self._line}: the array does not end; the file may have been cut short"
                )
            yield from self._entry(depth)
        self._pass(self._at + 1)

    def _entry(self, depth: int) -> Entries:
        """A field at a time, since one may turn out to hold all the entries."""
        line, start, holder = self._line, self._num_chars, None
        if depth > MAX_DEPTH:
            raise too_deep(line)
        if self._peek() != "{":
            raise InvalidRequest(
                f"line {line}: expected a JSON object, not {self._value(line)!r:.60}"
            )
        self._pass(self._at + 1)
        entry: dict[str, Any] = {}
        mark = self._take("}", line) if self._peek() == "}" else ","
        while mark == ",":
            if self._peek() != '"':
                raise self._invalid(line, self._at, "Expecting a name in double quotes")
            name = self._value(line)
            self._take(":", line)
            if self._peek() == "[" and name in _LISTS and _PROMPTS.isdisjoint(entry):
                yield from self._array(depth + 1)
                holder = name
            else:
                entry[name] = self._value(line)
            if not holder and self._num_chars - start >= MAX_ENTRY_CHARS:
                raise too_long(line)
            mark = self._take(",}", line)
        if not holder:
            check_depth(entry, line)
            yield line, entry
        elif both := _PROMPTS & entry.keys():
            raise InvalidRequest(f"line {line}: an entry has both {holder!r} and {min(both)!r}")

    def _value(self, line: int) -> Any:
        while True:
            can_grow = not self._has_ended and len(self._text) - self._at <= MAX_ENTRY_CHARS + 64
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
                if not can_grow or end + 64 < len(self._text):  # else a number may go on
                    break
            except json.JSONDecodeError as error:
                if self._has_ended or self._text.find("\n", error.pos) >= 0:
                    raise self._invalid(line, error.pos, error.msg) from None
                if not can_grow:
                    raise too_long(line) from None
            except ValueError as error:
                raise InvalidRequest(f"line {line}: {error}") from None
            except RecursionError:
                raise too_deep(line) from None
            self._read_more()
        if _UNDECODED.search(self._text, self._at, end):
            raise InvalidRequest(f"line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8")
        self._pass(end)
        return value

    def _read_more(self) -> None:
        more = self._file.read(max(_CHUNK_CHARS, min(len(self._text) - self._at, 2**21)))
        self._text, self._at, self._has_ended = self._text[self._at :] + more, 0, not more

    def _pass(self, end: int) -> None:
        if (newline := self._text.rfind("\n", self._at, end)) < 0:
            self._column += end - self._at
        else:
            self._line += self._text.count("\n", self._at, end)
            self._column = end - newline
        self._num_chars += end - self._at
        self._at = end

    def _peek(self, blanks: re.Pattern[str] = _BLANKS) -> str:
        """The next character that is not one of these. Empty at the end."""
        while True:
            self._pass(blanks.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or self._has_ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def _take(self, marks: str, line: int) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise self._invalid(line, self._at, f"Expecting {marks[0]!r}")
        self._pass(self._at + 1)
        return mark

    def _invalid(self, line: int, at: int, problem: str) -> InvalidRequest:
        self._pass(at)
        if self._line > line and self._column == 1:  # it has run into the next entry, or the end
            return InvalidRequest(f"line {line}: not valid JSON: the entry may have been cut short")
        return InvalidRequest(
            f"line {self._line}: not valid JSON at column {self._column}: {problem}"
        )


def check_depth(value: Any, line: int) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        items = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
        if sum(map(len, level)) > MAX_ENTRY_CHARS:  # YAML's aliases can make much of little
            raise too_long(line)
    raise too_deep(line)


def too_long(line: int) -> InvalidRequest:
    return InvalidRequest(f"line {line}: longer than the limit of {MAX_ENTRY_CHARS:,} characters")


def too_deep(line: int) -> InvalidRequest:
    return InvalidRequest(f"line {line}: nested deeper than the limit of {MAX_DEPTH} levels")
