"""JSON schemas, narrowed to the fields that they name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_BY_NAME = ("$defs", "definitions", "properties", "patternProperties")
_IN_TURN = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_MAY_NEED_MORE = ("additionalProperties", "patternProperties", "minProperties")


class _Merges(Exception):
    """An object's fields come from several schemas, so that none of them names all."""


def mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which each subschema has been changed, the inner ones first."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            result[keyword] = {name: mapped(each, change) for name, each in value.items()}
        elif keyword in _IN_TURN and isinstance(value, list):
            result[keyword] = [mapped(each, change) for each in value]
        elif keyword in _SINGLE:
            result[keyword] = mapped(value, change)
    return change(result)


def subschemas(schema: Any) -> list[Schema]:
    found: list[Schema] = []

    def note(each: Schema) -> Schema:
        found.append(each)
        return each

    mapped(schema, note)
    return found


def closed(schema: Schema) -> Any:
    """An object that lists its properties, and says nothing of others, may have no others."""
    try:
        return mapped(schema, _close)
    except _Merges:
        return schema


def _close(schema: Schema) -> Schema:
    has_fields = "properties" in schema or "required" in schema
    if "allOf" in schema or (has_fields and schema.keys() & {"anyOf", "oneOf", "$ref"}):
        raise _Merges
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list):
        return schema
    is_open = schema.keys() & _MAY_NEED_MORE or any(str(name) not in named for name in required)
    return schema if is_open else {**schema, "additionalProperties": False}
