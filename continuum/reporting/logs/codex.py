"""Codex's transcripts: the items of the Responses API, in the order in which they were added."""

from __future__ import annotations

from collections.abc import Iterable

from continuum.reporting.logs.bodies import prompt_tokens
from continuum.reporting.logs.reader import (
    Logged,
    Reader,
    Reading,
    check,
    join_replies,
    keyword,
    seconds,
)
from continuum.reporting.logs.responses import read_item
from continuum.wire.api import Json

_KINDS = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_UNSENT = ("ghost_snapshot", "other")
_OLD_HEADER = frozenset({"id", "timestamp", "instructions", "git"})


class Codex(Reader):
    """A request is held back until its reply has ended, which is when its usage is written."""

    name, holds_back = "Codex's transcripts", True

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._system: list[Json] = []
        self._history: list[Json] = []
        self._model, self._is_replying, self._is_old = "", False, False
        self._has_begun = False
        self._held: Logged | None = None

    def claims(self, entry: Json) -> bool:
        if "type" in entry and "payload" in entry:
            return self._has_begun or entry["type"] in _KINDS
        is_old_header = {"id", "timestamp"} <= entry.keys() <= _OLD_HEADER
        return is_old_header or (self._is_old and bool(entry.keys() & {"type", "record_type"}))

    def read(self, entry: Json) -> Iterable[Logged]:
        if "payload" not in entry:  # the first versions wrote a header, and then bare items
            self._is_old = True
            kind = (
                "response_item" if "type" in entry else "session_meta" if "id" in entry else "state"
            )
            entry = {"type": kind, "payload": entry}
        payload, self._has_begun = entry["payload"], True
        match keyword(entry["type"]), payload:
            case "session_meta", _:
                base = payload.get("base_instructions") or payload.get("instructions")
                base = base["text"] if isinstance(base, dict) else base
                self._system = [{"role": "system", "content": base}] if base else []
                self._history, self._is_replying = [], False
                self._model = payload.get("model") or ""
            case "turn_context", {"model": model}:
                self._model = model
            case "response_item", _ if payload.get("type") not in _UNSENT:
                return self._add(payload, seconds(entry.get("timestamp")))
            case "compacted", _:
                self._compact(payload)
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(num_turns)}:
                asked = [n for n, message in enumerate(self._history) if message["role"] == "user"]
                if num_turns and asked:
                    del self._history[asked[-num_turns:][0] :]
            case "event_msg", {"type": "token_count", "info": {"last_token_usage": usage}}:
                if self._held and not self._held.prompt_tokens:
                    self._held = self._held._replace(prompt_tokens=prompt_tokens(usage))
        return ()

    def _add(self, item: Json, time: float) -> Iterable[Logged]:
        said = read_item(item)
        was_replying, done = self._is_replying, list[Logged]()
        self._is_replying = not said or said[0]["role"] == "assistant"
        if self._is_replying and not was_replying:
            done += self.finish()
            if prompt := self._system + self._history:
                self.reading.notes["Counted without Codex's tools"] += 1
                self._held = Logged(prompt, {}, self._model, time, is_partial=True)
                check(self._held)
            else:
                self.skip("replies that open a conversation, and so have no prompt")
        self._history[-1:] = join_replies(self._history[-1:] + said)
        return done

    def _compact(self, payload: Json) -> None:
        if (items := payload.get("replacement_history")) is not None:
            kept = (item for item in items if item.get("type") not in _UNSENT)
            self._history = join_replies(message for item in kept for message in read_item(item))
        else:
            asked = [m for m in self._history if m["role"] in ("developer", "user")]
            self._history = [*asked, {"role": "user", "content": payload.get("message") or ""}]
        self._is_replying = False

    def finish(self) -> Iterable[Logged]:
        held, self._held = self._held, None
        return [held] if held else ()
