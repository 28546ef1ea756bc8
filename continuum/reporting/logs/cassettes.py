"""vcrpy's cassettes, in YAML or JSON."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPMethod
from typing import IO, Any

from continuum.errors import InvalidRequest
from continuum.reporting.logs.bodies import api_at, read_body
from continuum.reporting.logs.files import Entries, check_depth, too_deep
from continuum.reporting.logs.reader import Logged, Reader, parsed
from continuum.wire.api import MALFORMED, Api, Json, StreamError

YAML_START = re.compile(r"(?:(?:#|---|%YAML).*\s+)*(?:interactions|version):")


def yaml_entries(file: IO[str]) -> Entries:
    """libyaml's events, put together one interaction at a time."""
    import yaml

    class Loader(yaml.CSafeLoader, yaml.composer.Composer):
        pass

    loader: Any = Loader(file)
    depth, line = 0, 1
    try:
        while event := loader.get_event():
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.DocumentStartEvent):
                loader.anchors = {}
            if depth == 2 and isinstance(event, yaml.SequenceStartEvent):
                while not loader.check_event(yaml.SequenceEndEvent):
                    line = loader.peek_event().start_mark.line + 1
                    entry = loader.construct_document(loader.compose_node(None, None))
                    if not isinstance(entry, dict):
                        raise InvalidRequest(f"line {line}: an interaction should be a mapping")
                    check_depth(entry, line)
                    yield line, entry
    except RecursionError:
        raise too_deep(line) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else line
        raise InvalidRequest(f"line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InvalidRequest(f"line {line}: not valid YAML: {error}") from None


def _content(message: Json) -> Any:
    body = message.get("parsed_body") or message.get("body") or message.get("content")
    body = body["string"] if isinstance(body, dict) and "string" in body else body
    return gzip.decompress(body) if isinstance(body, bytes) and body[:2] == b"\x1f\x8b" else body


def _response(api: Api, response: Json) -> Any:
    """None if it cannot be read: it only adds to what the request says."""
    with suppress(*MALFORMED, StreamError, OSError, EOFError, zlib.error):
        content = _content(response)
        with suppress(ValueError):
            return parsed(content)
        framing, assembler = api.framing(), api.assembler()
        data = content.encode() if isinstance(content, str) else content
        for _, event in (*framing.feed(data), *framing.feed(b"")):
            if event is not None:
                assembler.push(event)
        return assembler.response
    return None


def _date(response: Json) -> float:
    for name, value in (response.get("headers") or {}).items():
        if name.lower() == "date":
            with suppress(*MALFORMED):  # people scrub their cassettes
                date = value[0] if isinstance(value, list) else value
                return parsedate_to_datetime(date).timestamp()
    return 0.0


class Cassette(Reader):
    name = "vcrpy cassettes"

    def claims(self, entry: Json) -> bool:
        return isinstance(entry.get("request"), dict) and "uri" in entry["request"]

    def read(self, entry: Json) -> Iterable[Logged]:
        request, response = entry["request"], entry.get("response") or {}
        api, model = api_at(request["uri"].strip())
        method = HTTPMethod(request.get("method", "POST").strip().upper())
        if not api or method is not HTTPMethod.POST:
            return self.skip("requests that ask for no text, such as embeddings")
        if int(response.get("status_code") or response.get("status", {}).get("code", 0)) >= 400:
            return self.skip("requests that failed")
        if not (content := _content(request)):
            return self.skip("requests whose messages were not logged")
        body = parsed(content)
        known = {"model": body.get("model") or model, "time": _date(response)}
        return [read_body(body, self.reading, _response(api, response), api, **known)]
