"""Reads a log of requests, and tells its format from its content."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from continuum.errors import InvalidRequest, describe
from continuum.reporting.logs.batches import AnthropicBatch, OpenAIBatch
from continuum.reporting.logs.bodies import Bodies
from continuum.reporting.logs.cassettes import YAML_START, Cassette, yaml_entries
from continuum.reporting.logs.claude_code import ClaudeCode
from continuum.reporting.logs.codex import Codex
from continuum.reporting.logs.files import BLANK, Entries, JsonScanner, name_of, opened
from continuum.reporting.logs.files import read_objects as read_objects
from continuum.reporting.logs.litellm import LiteLLM
from continuum.reporting.logs.reader import Logged as Logged
from continuum.reporting.logs.reader import Reader, check
from continuum.reporting.logs.reader import Reading as Reading
from continuum.reporting.logs.sharegpt import ShareGPT
from continuum.reporting.logs.spans import Spans
from continuum.wire.api import MALFORMED, Json

READERS: tuple[type[Reader], ...] = (
    *(LiteLLM, OpenAIBatch, AnthropicBatch, Cassette, Spans, ShareGPT, Codex, ClaudeCode),
    Bodies,
)
"""The first that claims an entry has it."""

_STORE, _SQLITE = "Continuum's store", b"SQLite format 3\0"
_OTHER_FILES = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x28\xb5\x2f\xfd": "zstd data",
    b"\xfd7zXZ": "xz data",
    b"BZh": "bzip2 data",
    b"%PDF": "a PDF",
    b"<": "XML or HTML",
    b"http_interactions:": "a cassette of Ruby's VCR",
    _SQLITE: "a SQLite database, which must be given by its path and not compressed",
}
_OTHER_ENTRIES = {
    ("custom_id", "response"): "the output of an OpenAI batch, which has no prompts",
    ("custom_id", "result"): "the results of an Anthropic batch, which have no prompts",
    ("hash_ids",): "a Mooncake trace, which `continuum simulate` reads",
    ("log",): "an HTTP archive (HAR)",
    ("mapping",): "an export of ChatGPT",
    ("chat_messages",): "an export of claude.ai",
    ("instruction",): "an Alpaca data set",
    ("run_type",): "a LangSmith run",
    ("prompt",): "a bare prompt, where a request needs 'messages'",
}


def _unknown(found: str) -> str:
    names = [reader.name for reader in (READERS[-1], *READERS[:-1])]
    return f"found {found}. These are read: {'; '.join(names)}; {_STORE}"


def _name_entry(entry: Json) -> str:
    named = (name for fields, name in _OTHER_ENTRIES.items() if entry.keys() >= set(fields))
    fields = f"an object with the fields {list(entry)!r:.200}, where a request needs 'messages'"
    return next(named, fields)


def _is_store(path: str) -> bool:
    if path.startswith(("postgresql://", "postgres://", "postgresql+")):
        return True
    if path == "-" or not Path(path).is_file():  # a pipe can be read only once
        return False
    with opened(path) as (head, _), Path(path).open("rb") as file:
        return head.startswith(_SQLITE) and file.read(len(_SQLITE)) == _SQLITE


def read_log(path: str, reading: Reading) -> Iterator[Logged]:
    """Each request, checked. `reading` is told what the formats were, and what was left out."""
    is_empty, is_store = True, _is_store(path)
    if is_store:
        from continuum.reporting.logs.store import read_store

        reading.formats[_STORE] = None
    for request in read_store(path, reading) if is_store else _read_file(path, reading):
        is_empty = False
        yield request
    if is_empty:
        name = "the store" if is_store else name_of(path)  # a URL may hold a password
        raise InvalidRequest(". ".join([f"{name} holds no requests", *reading.sentences()]))


def _read_file(path: str, reading: Reading) -> Iterator[Logged]:
    with opened(path) as (head, file):
        text = head.decode(json.detect_encoding(head[:4]), "replace").lstrip(BLANK)
        if not text or text[0] in "{[":
            yield from _read_entries(JsonScanner(file).entries(), reading)
        elif YAML_START.match(text):
            yield from _read_entries(yaml_entries(file), reading)
        else:
            named = (name for start, name in _OTHER_FILES.items() if head.startswith(start))
            first = text.splitlines()[0][:60]
            kind = "CSV or other text" if "," in first or "\t" in first else "text"
            found = next(named, f"{kind} that is not valid JSON, starting {first!r}")
            raise InvalidRequest(f"line 1: {_unknown(found)}")


def _read_entries(entries: Entries, reading: Reading) -> Iterator[Logged]:
    readers, last = [reader(reading) for reader in READERS], None
    for line, entry in entries:
        name = None
        try:
            if not (reader := next((each for each in readers if each.claims(entry)), None)):
                raise InvalidRequest(_unknown(_name_entry(entry)))
            if last and last is not reader:
                yield from last.finish()
            if name := (last := reader).name_for(entry):
                reading.formats[name] = None
            for request in reader.read(entry):
                if not reader.holds_back:
                    check(request)
                yield request
        except InvalidRequest as error:
            raise InvalidRequest(f"line {line}: {error}") from None
        except (*MALFORMED, OverflowError, RecursionError) as error:
            problem = f"{error} is missing" if type(error) is KeyError else describe(error)
            raise InvalidRequest(f"line {line}: not as in {name or 'a log'}: {problem}") from None
    if last:
        yield from last.finish()


def read_requests(path: str, reading: Reading | None = None) -> list[tuple[list[Any], Json]]:
    """The messages and options of each request, all checked before any is used."""
    return [request[:2] for request in read_log(path, reading or Reading())]
