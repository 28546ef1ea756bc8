"""The results of memoised functions in one recording."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable
from pathlib import Path

from continuum.concurrency import Cancellation
from continuum.errors import CacheMiss
from continuum.integrations.pytest.credentials import without_fields, without_secrets
from continuum.integrations.pytest.files import RecordedResult
from continuum.pipeline.runtime import Runtime
from continuum.pipeline.tool_results import ToolCall, ToolResults

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 400


class RecordedResults:
    def __init__(self, path: Path, mode: str, old: list[RecordedResult], runtime: Runtime) -> None:
        self.path, self.mode, self.old, self.runtime = path, mode, old, runtime
        self.new: dict[str, RecordedResult] = {}
        self.num_replayed = 0
        filling = ToolResults(runtime, "", {})
        for each in () if mode == "refresh" else old:
            filling.remember(bytes.fromhex(each.key), json.dumps(each.result).encode())

    def for_call(self, on_problem: Callable[[str], object]) -> ToolResults:
        return _ForCall(self, on_problem)

    def to_save(self, has_passed: bool) -> list[RecordedResult]:
        """In an order that does not depend on how threads ran."""
        kept = [] if self.mode == "refresh" and has_passed else self.old
        if not self.new:
            return kept
        results = {each.key: each for each in kept} | self.new
        return sorted(results.values(), key=lambda each: each[:3])


class _ForCall(ToolResults):
    is_portable = True

    def __init__(self, recorded: RecordedResults, on_problem: Callable[[str], object]) -> None:
        super().__init__(recorded.runtime, "", {})
        self._recorded, self._on_problem = recorded, on_problem

    def look_up(self, call: ToolCall, cancellation: Cancellation) -> bytes | None:
        found = super().look_up(call, cancellation)
        self._recorded.num_replayed += found is not None
        return found

    def begin(self, call: ToolCall) -> None:
        if self._recorded.mode == "replay":
            asked = call.name, _arguments(call)
            message = f"{asked[0]}({asked[1]}) is not recorded in {self._recorded.path}"
            if any(old[:2] == asked for old in self._recorded.old):
                message += "\nIt was, but the function, or something that it reads, has changed."
            self._on_problem(message)
            raise CacheMiss(message)

    def commit(self, call: ToolCall, value: bytes) -> None:
        super().commit(call, value)
        key, result = call.key.hex(), json.loads(without_secrets(value.decode()))
        self._recorded.new[key] = RecordedResult(call.name, _arguments(call), key, result)


def _arguments(call: ToolCall) -> str:
    given = without_fields({name: _without_secrets(v) for name, v in call.arguments.items()})
    text = ", ".join(f"{name}={_BRIEF.repr(value)}" for name, value in given.items())
    return without_secrets(re.sub(r" at 0x[\da-fA-F]+", "", text))


def _without_secrets(value: object) -> object:
    """Before it is shortened, which could leave half of one."""
    return without_secrets(value) if isinstance(value, str) else value
