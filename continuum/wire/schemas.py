"""JSON schemas, narrowed to the fields that they name."""

from __future__ import annotations

from typing import Any

_BY_NAME = ("$defs", "definitions", "properties", "patternProperties")
_IN_TURN = ("anyOf", "oneOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_MAY_NEED_MORE = ("additionalProperties", "patternProperties", "minProperties")


class _Merges(Exception):
    """An object's fields come from several schemas, so that none of them names all."""


def closed(schema: Any) -> Any:
    """An object that lists its properties, and says nothing of others, may have no others."""
    try:
        return _closed(schema)
    except _Merges:
        return schema


def _closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    has_fields = "properties" in schema or "required" in schema
    if "allOf" in schema or (has_fields and schema.keys() & {"anyOf", "oneOf", "$ref"}):
        raise _Merges
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            result[keyword] = {name: _closed(each) for name, each in value.items()}
        elif keyword in _IN_TURN and isinstance(value, list):
            result[keyword] = [_closed(each) for each in value]
        elif keyword in _SINGLE:
            result[keyword] = _closed(value)
    named, required = schema.get("properties"), schema.get("required", [])
    is_listed = isinstance(named, dict) and isinstance(required, list)
    if (
        is_listed
        and not schema.keys() & _MAY_NEED_MORE
        and all(n in [*result["properties"]] for n in required)
    ):
        result["additionalProperties"] = False
    return result
