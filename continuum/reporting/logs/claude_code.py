"""Claude Code's transcripts: a tree of entries, each of which names its parent.

A reply is an entry for each of its blocks. These, and the results of its calls, may come in any
order and on branches of their own, so they are gathered in one node, named by the reply's id.
"""

from __future__ import annotations

from collections.abc import Iterable

from continuum.reporting.logs.bodies import prompt_tokens
from continuum.reporting.logs.messages import read_message
from continuum.reporting.logs.reader import (
    Logged,
    Reader,
    Reading,
    Threads,
    join_replies,
    keyword,
    seconds,
)
from continuum.reporting.scratch import DiskDict
from continuum.wire.api import Json

_SIGNS = ("sessionId", "session_id", "parentUuid", "leafUuid", "snapshot")
_HOUR = 3600.0


class ClaudeCode(Reader):
    name = "Claude Code's transcripts"

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._threads, self._node_of = Threads(), DiskDict()
        self._last: dict[object, str] = {}
        """By thread, for entries that name no parent."""
        self._num_entries, self._lifetime_seconds = 0, 0.0

    def claims(self, entry: Json) -> bool:
        if not isinstance(entry.get("type"), str) or entry.keys() & {"messages", "payload"}:
            return False
        is_turn = entry["type"] in ("user", "assistant") and "message" in entry
        is_bookkeeping = self._num_entries and not entry.keys() & {"input", "content", "call_id"}
        return bool(is_turn or is_bookkeeping) or any(name in entry for name in _SIGNS)

    def read(self, entry: Json) -> Iterable[Logged]:
        self._num_entries += 1
        uuid = entry.get("uuid") or f"entry {self._num_entries}"
        if self._node_of.get(uuid) is not None:
            return self.skip("entries that a resumed session repeats")
        session = entry.get("sessionId") or entry.get("session_id")
        thread = session, entry.get("parent_tool_use_id") or entry.get("isSidechain") or None
        parent = self._last.get(thread, "")
        if "parentUuid" in entry and not entry["parentUuid"]:
            parent = ""
        elif (named := self._node_of.get(entry.get("parentUuid"))) is not None:
            parent = named
        elif "parentUuid" in entry:
            self.reading.notes["Entries whose parent is missing, taken to follow the last"] += 1
        node, requests = self._add(entry, uuid, parent)
        self._node_of[uuid] = self._last[thread] = node
        return requests

    def _add(self, entry: Json, uuid: str, parent: str) -> tuple[str, Iterable[Logged]]:
        if (role := keyword(entry["type"])) not in ("user", "assistant"):
            return "" if entry.get("subtype") == "compact_boundary" else parent, ()
        message = entry["message"]
        if message.get("model") == "<synthetic>" or entry.get("isApiErrorMessage"):
            return parent, self.skip("replies that no model wrote")
        said = read_message({"role": role, "content": message["content"]})
        name = uuid
        if role == "assistant":
            name = message.get("id") or entry.get("requestId") or uuid
        elif said[0]["role"] == "tool" and parent:
            name = parent
        if node := self._threads.get(name):
            whole = sorted(node[1] + said, key=lambda each: each["role"] != "assistant")
            self._threads.put(name, node[0], join_replies(whole))
            return name, ()
        self._threads.put(name, parent, said)
        return name, self._request(entry, parent) if role == "assistant" else ()

    def _request(self, entry: Json, parent: str) -> Iterable[Logged]:
        if not (prompt := self._threads.messages(parent)):
            return self.skip("replies that open a conversation, and so have no prompt")
        usage = entry["message"].get("usage") or {}
        if any((written := usage.get("cache_creation") or {}).values()):
            self._lifetime_seconds = _HOUR if written.get("ephemeral_1h_input_tokens") else 0.0
        self.reading.notes["Counted without Claude Code's system prompt and tools"] += 1
        model, time = entry["message"].get("model") or "", seconds(entry.get("timestamp"))
        return [Logged(prompt, {}, model, time, prompt_tokens(usage), self._lifetime_seconds, True)]
