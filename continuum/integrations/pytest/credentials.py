"""Keeps credentials out of the bodies of recorded calls. Those in headers never get this far."""

from __future__ import annotations

import os
import re
from typing import Any

import orjson

MIN_SECRET_CHARS = 12
"""A shorter value is a placeholder, and could well be a word of a prompt."""

_VARIABLE = re.compile(r"API_?KEY|ACCESS_KEY|SECRET|PASSWORD|TOKEN$", re.IGNORECASE)
_FIELD = re.compile(
    r"(api|access|secret)[-_]?key$|(access|auth|authorization|bearer|session)[-_]?token$"
    r"|secret$|password$|^authorization$",
    re.IGNORECASE,
)


def without_variables(value: Any) -> Any:
    """A copy in which the value of each secret environment variable is its name."""
    return orjson.loads(without_secrets(orjson.dumps(value).decode()))


def without_secrets(dumped: str) -> str:
    """The same, for JSON."""
    secrets = sorted(
        (-len(secret), name, orjson.dumps(secret).decode()[1:-1])
        for name, secret in os.environ.items()
        if _VARIABLE.search(name) and len(secret) >= MIN_SECRET_CHARS and secret.isascii()
        if not secret.isdigit()  # it could stand outside a string
    )
    for _, name, secret in secrets:
        dumped = dumped.replace(secret, orjson.dumps(f"<{name}>").decode()[1:-1])
    return dumped


def without_fields(value: Any, name: str = "") -> Any:
    """A request's options, less the text of those that are named as credentials."""
    if isinstance(value, dict):
        return {key: without_fields(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [without_fields(inner) for inner in value]
    return "<secret>" if isinstance(value, str) and _FIELD.search(str(name)) else value
