"""The date in a prompt. Nothing here needs torch, since it is part of a stored reply's key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import orjson

from continuum.errors import InvalidRequest

CLOCK = "strftime_now"
_VARIABLES = ("date_string", "current_date")
"""With these, Llama's templates and some others print a given date instead of today's."""
_HEADER_BYTES = 32 << 20
# A template can be given no function, so its clock is replaced in its own language.
_OWN_CLOCK = (
    "{% macro strftime_now(format) %}{% set day = namespace(text=format) %}"
    "{% for code, value in date_codes | default([]) %}"
    "{% set day.text = day.text | replace(code, value) %}"
    "{% endfor %}{{ day.text }}{% endmacro %}\n"
)


def read_date(options: Mapping[str, Any]) -> date:
    try:
        return date.fromisoformat(options["date"]) if "date" in options else date.today()
    except (TypeError, ValueError):
        raise InvalidRequest(
            f"date must be a day such as '2025-01-31', not {options['date']!r:.80}"
        ) from None


def with_clock(source: str) -> str:
    return _OWN_CLOCK + source if CLOCK in source else source


def clock_variables(day: date) -> dict[str, Any]:
    """The day is in a call's key and the hour is not, so it is always midnight."""
    codes = [(f"%{code}", day.strftime(f"%{code}")) for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"]
    unpadded = [(f"%-{code[1]}", value.lstrip("0 ") or "0") for code, value in codes]
    return {"date_codes": [*codes, *unpadded, ("%%", "%")]}


def date_words(template: str | None, files: Iterable[Path]) -> frozenset[str]:
    """Which of the clock and the variables a model's template names; none if not the clock."""
    texts = [template.encode()] if template else map(_header, files)
    return frozenset(
        word
        for text in texts
        if CLOCK.encode() in text
        for word in (CLOCK, *_VARIABLES)
        if word.encode() in text
    )


def _header(path: Path) -> bytes:
    """A template is in a small file, or near the start of one that also has the weights."""
    if path.suffix == ".safetensors" or path.name == "tokenizer.json" or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(min(_HEADER_BYTES, path.stat().st_size))


def prints_today(words: frozenset[str], body: bytes) -> bool:
    """For a canonical request."""
    if not words or "messages" not in (request := orjson.loads(body)):
        return False
    variables = request["options"].get("chat_template_kwargs")
    is_given = isinstance(variables, dict) and any(variables.get(w) for w in words - {CLOCK})
    return "date" not in request["options"] and not is_given
