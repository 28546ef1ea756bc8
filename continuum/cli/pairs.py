"""Reads labelled pairs of questions from JSON Lines or CSV, however they were saved."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from continuum.errors import InvalidRequest
from continuum.extras import require

_COLUMNS = [
    ("a", "b"),
    *(
        (f"{stem}{x}", f"{stem}{y}")
        for stem in ("question", "sentence", "text", "q")
        for x, y in ("12", "ab")
    ),
]
_LABEL_COLUMNS = ("same", "label", "isduplicate", "duplicate")
_TRUE = "true t yes y 1 same wahr vrai verdadero verdadeiro vero waar"
_FALSE = "false f no n 0 different falsch faux falso onwaar"
_LABELS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
"""Spreadsheets write a truth value in their own language."""
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_TITLE_ROWS = 30
_EXPECTED = "a, b and same"


class Pair(NamedTuple):
    a: str
    b: str
    same: bool
    line: int


def read_pairs(location: str) -> list[Pair]:
    """From a file, or from standard input for "-". The content tells the format, not the name."""
    try:
        data = sys.stdin.buffer.read() if location == "-" else Path(location).read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read {location}: {error.strerror}") from None
    try:
        text = re.sub(r"\A\s*?```\w*$|^```\s*\Z", "", _decode(data), flags=re.M)  # from a chat
        is_json = re.match(r"(?:\s*(?:#|//).*\n)*\s*(?:\[\s*)?\{", text)
        pairs = list(_from_json(text) if is_json else _from_csv(text)) if text.strip() else []
    except InvalidRequest as error:
        raise InvalidRequest(f"{location}: {error}") from None
    if not pairs:
        raise InvalidRequest(f"{location} holds no pairs")
    return pairs


def _decode(data: bytes) -> str:
    require("calibrate", "semantic", "chardet")
    import chardet

    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InvalidRequest("this is a workbook or an archive; save it as CSV or JSON Lines")
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    try:
        text = data.decode(found["encoding"] or "utf-8")  # it names none for control characters
    except UnicodeDecodeError:
        raise InvalidRequest("its encoding is unknown; save it as UTF-8") from None
    # Files that were joined have a mark in the middle, and DOS tools end with Ctrl-Z.
    return re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a\0")


def _name(key: str) -> str:
    return re.sub(r"[\W_]+", "", key.lower())


def _columns(names: Iterable[str]) -> tuple[str, str, str] | None:
    names = set(names)
    texts = next((columns for columns in _COLUMNS if names.issuperset(columns)), None)
    label = next((name for name in _LABEL_COLUMNS if name in names), None)
    return (*texts, label) if texts and label else None


def _pair(a: Any, b: Any, label: Any, line: int) -> Pair:
    for text in (a, b):
        if not isinstance(text, str) or not text.strip() or _SURROGATE.search(text):
            raise InvalidRequest(f"line {line}: a question must be text, not {text!r:.40}")
    word = re.sub(r"[.,]0+$", "", str(label).strip().lower())
    if word not in _LABELS:
        raise InvalidRequest(
            f"line {line}: the label must be true or false, yes or no, or 1 or 0, not {label!r:.40}"
        )
    return Pair(a.strip(), b.strip(), _LABELS[word], line)


def _from_json(text: str) -> Iterator[Pair]:
    """Objects one after another: on a line each, spread over lines, or in an array."""
    decoder, between = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*")
    position, counted, line = 0, 0, 1
    while (gap := between.match(text, position)) and (position := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InvalidRequest(f"line {line} is not valid JSON: {cause}") from None
        fields = {_name(k): v for k, v in value.items()} if isinstance(value, dict) else {}
        if (columns := _columns(fields)) is None:
            raise InvalidRequest(f"line {line} is not an object with the fields {_EXPECTED}")
        a, b, label = (fields[name] for name in columns)
        yield _pair(a, b, label, line)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidRequest(f"line {line}: its quotes do not match ({error})") from None


def _find_header(text: str) -> tuple[int, str, list[str], tuple[str, str, str]]:
    """The delimiter is whichever makes the columns appear. Titles may stand above them."""
    for number, line in enumerate(text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS], 1):
        for delimiter in ",;\t|":
            names = [_name(cell) for cell in line.split(delimiter)]
            if columns := _columns(names):
                return number, delimiter, names, columns
    first = text.strip().partition("\n")[0]
    raise InvalidRequest(f"no header names the columns {_EXPECTED}; it starts with {first!r:.80}")


def _from_csv(text: str) -> Iterator[Pair]:
    header_line, delimiter, names, columns = _find_header(text)
    if repeated := [name for name in columns if names.count(name) > 1]:
        raise InvalidRequest(f"line {header_line}: two columns are named {repeated[0]!r}")
    body = "\n" * header_line + "".join(text.split("\n", header_line)[header_line:])
    for line, row in _rows(body, delimiter):
        is_note = row[0].startswith("#") and not any(row[1:])
        if is_note or [_name(cell) for cell in row] == names:
            continue
        if any(map(str.strip, row[len(names) :])):
            raise InvalidRequest(
                f"line {line} has more cells than the header; quote text that holds {delimiter!r}"
            )
        cells = dict(zip(names, row, strict=False))
        a, b, label = (cells.get(name, "") for name in columns)
        yield _pair(a, b, label, line)
