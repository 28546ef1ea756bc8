"""Reads a log of JSON objects as people save it: JSON Lines, an array, or one after another."""

from __future__ import annotations

import gzip
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any

from continuum.errors import InvalidRequest
from continuum.pipeline.call import make_call
from continuum.wire.registry import APIS

MAX_ENTRY_CHARS = 8 * 2**20
MAX_DEPTH = 64

_BLANK = " \t\r\n\ufeff\x1a"  # joined files carry their byte-order marks; DOS ends with ^Z
_SEPARATORS = re.compile(f"[{_BLANK},]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


_decoder = json.JSONDecoder(parse_constant=_no_constant)


def read_objects(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the number of the line on which it starts. "-" is standard input."""
    try:
        with ExitStack() as stack:
            binary: Any = (
                sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            )
            binary = binary if hasattr(binary, "peek") else io.BufferedReader(binary)
            if binary.peek(2)[:2] == b"\x1f\x8b":
                binary = stack.enter_context(gzip.GzipFile(fileobj=binary))
            encoding = json.detect_encoding(binary.peek(4)[:4])
            yield from _objects(io.TextIOWrapper(binary, encoding, errors="surrogateescape"))
    except (OSError, EOFError, UnicodeError) as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    except InvalidRequest as error:
        raise InvalidRequest(f"{'standard input' if path == '-' else path}, {error}") from None


def _objects(file: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_ENTRY_CHARS + 2), ""), start=1):
        if not (text := line.strip(_BLANK)):
            continue
        if is_first and (text[0] == "[" or text == "{"):
            yield from _scan(line + file.read(), number)
            return
        if len(line) > MAX_ENTRY_CHARS + 1:
            raise _too_long(number)
        is_first = False
        yield from _scan(text, number)


def _scan(text: str, line: int) -> Iterator[tuple[int, dict[str, Any]]]:
    first_line, at, counted, in_array = line, 0, 0, False
    while (at := _SEPARATORS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "[]"[in_array]:
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = _decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            place = f"line {first_line + error.lineno - 1}"
            raise InvalidRequest(
                f"{place}: not valid JSON at column {error.colno}: {error.msg}"
            ) from None
        except ValueError as error:
            raise InvalidRequest(f"line {line}: {error}") from None
        except RecursionError:
            raise _too_deep(line) from None
        if at - counted > MAX_ENTRY_CHARS:
            raise _too_long(line)
        if _UNDECODED.search(text, counted, at):
            raise InvalidRequest(f"line {line}: not UTF-8 or UTF-16 text; save the file as UTF-8")
        if not isinstance(value, dict):
            raise InvalidRequest(f"line {line}: expected a JSON object, not {value!r:.60}")
        _check_depth(value, line)
        yield line, value
    if in_array:
        raise InvalidRequest(
            f"line {line}: the array does not end; the file may have been cut short"
        )


def _check_depth(value: Any, line: int) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        items = chain.from_iterable(v.values() if isinstance(v, dict) else v for v in level)
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise _too_deep(line)


def _too_long(line: int) -> InvalidRequest:
    return InvalidRequest(f"line {line}: longer than the limit of {MAX_ENTRY_CHARS:,} characters")


def _too_deep(line: int) -> InvalidRequest:
    return InvalidRequest(f"line {line}: nested deeper than the limit of {MAX_DEPTH} levels")


def read_requests(path: str) -> list[tuple[list[Any], dict[str, Any]]]:
    """The messages and options of each request, all checked before any is used."""
    requests = []
    for line, entry in read_objects(path):
        readings = filter(None, (api.read_logged(entry) for api in APIS))
        messages, options = next(readings, (None, {}))
        try:
            if not isinstance(messages, list):
                raise InvalidRequest("a request needs 'messages', a list")
            make_call("messages", messages, {**options, "model": "any:model"}, "").request()
        except InvalidRequest as error:
            raise InvalidRequest(
                f"{'standard input' if path == '-' else path}, line {line}: {error}"
            ) from None
        requests.append((messages, options))
    if not requests:
        raise InvalidRequest(f"{'standard input' if path == '-' else path} holds no requests")
    return requests
