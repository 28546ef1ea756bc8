"""The formats of calls for models whose templates do not show their own."""

from __future__ import annotations

import json
from collections.abc import Sequence

from continuum.backends.local.chat.call_format import Call, CallFormat
from continuum.backends.local.chat.derive_calls import Write, derive_calls
from continuum.backends.local.chat.markers import Markers

__all__ = ["BARE", "FORMATS", "OTHERS", "TAGGED", "WRITERS", "Call", "CallFormat"]


def _json(call: Call, key: str = "arguments") -> str:
    return json.dumps({"name": call[0], key: call[1]}, ensure_ascii=False)


def _tagged(calls: Sequence[Call]) -> str:
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


def _listed(calls: Sequence[Call]) -> str:
    return f"<|tool_call|>[{', '.join(map(_json, calls))}]"


def _python(calls: Sequence[Call]) -> str:
    def one(name: str, arguments: object) -> str:
        pairs = arguments.items() if isinstance(arguments, dict) else [("arguments", arguments)]
        values = (
            f"{key}={json.dumps(v, ensure_ascii=False) if isinstance(v, str) else repr(v)}"
            for key, v in pairs
        )
        return f"{name}({', '.join(values)})"

    return f"<|tool_call_start|>[{', '.join(one(*call) for call in calls)}]<|tool_call_end|>"


def _sectioned(calls: Sequence[Call]) -> str:
    each = (
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"
        f"{json.dumps(arguments, ensure_ascii=False)}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{''.join(each)}<|tool_calls_section_end|>"


def _fenced(calls: Sequence[Call]) -> str:
    def marker(*words: str) -> str:
        return "<\uff5c" + "\u2581".join(("tool", *words)) + "\uff5c>"

    each = (
        f"{marker('call', 'begin')}function{marker('sep')}{name}\n"
        f"```json\n{json.dumps(arguments)}\n```{marker('call', 'end')}"
        for name, arguments in calls
    )
    return marker("calls", "begin") + "\n".join(each) + marker("calls", "end")


def _xml(calls: Sequence[Call]) -> str:
    return "\n".join(
        f"<tool_call>\n<function={name}>\n"
        + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
        + "</function>\n</tool_call>"
        for name, arguments in calls
    )


def _bare(calls: Sequence[Call]) -> str:
    [call] = calls
    return _json(call, "parameters")


def _after_python_tag(calls: Sequence[Call]) -> str:
    return "<|python_tag|>" + _bare(calls)


def _derived(write: Write) -> CallFormat:
    return derive_calls(write, Markers())


WRITERS: dict[CallFormat, Write] = {_derived(w): w for w in (_tagged, _python, _listed, _sectioned)}
"""Hermes', LFM2's, Granite 3's and Kimi's. If a template ignores calls, they are written so."""
TAGGED, BARE = next(iter(WRITERS)), _derived(_bare)

FORMATS: list[CallFormat] = [*WRITERS, BARE]
"""A model's is the first whose opening it mentions. One that is added here overrides a template."""

OTHERS = (*WRITERS, *map(_derived, (_xml, _fenced, _after_python_tag)), BARE)
"""With Qwen3.5's, DeepSeek-R1's and Llama's. They are read where a model's own does not fit."""
