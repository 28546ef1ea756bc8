"""The input files of OpenAI's and Anthropic's batch APIs."""

from __future__ import annotations

from collections.abc import Iterable

from continuum.reporting.logs.bodies import api_at, read_body
from continuum.reporting.logs.reader import Logged, Reader
from continuum.wire.api import Json


class OpenAIBatch(Reader):
    name = "OpenAI batch files"

    def claims(self, entry: Json) -> bool:
        return "custom_id" in entry and isinstance(entry.get("body"), dict)

    def read(self, entry: Json) -> Iterable[Logged]:
        api, _ = api_at(url := (entry.get("url") or "").strip())
        if url and not api and "messages" not in entry["body"]:
            return self.skip("requests that ask for no text, such as embeddings")
        return [read_body(entry["body"], self.reading, entry.get("response"), api)]


class AnthropicBatch(Reader):
    name = "Anthropic batch files"

    def claims(self, entry: Json) -> bool:
        return isinstance(entry.get("params"), dict) and "messages" not in entry

    def read(self, entry: Json) -> Iterable[Logged]:
        return [read_body(entry["params"], self.reading)]
