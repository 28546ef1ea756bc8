"""Writes a node's value as JSON and reads it back with its types. Reading runs no stored code."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import sys
import uuid
import weakref
from collections.abc import Callable
from functools import reduce
from typing import Any

from continuum.calls import Reply, dump_steps, load_steps
from continuum.graph.prompts import OpenText
from continuum.unordered import Unordered


class Unstorable(Exception):
    """The value cannot be written, or what was written cannot be rebuilt in this process."""


_AS_TEXT: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    complex: (repr, complex),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
    type(pathlib.Path()): (str, pathlib.Path),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
}
_FROM_TEXT = {kind.__name__: read for kind, (_, read) in _AS_TEXT.items()}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}

# Classes defined inside functions cannot be found by name, except through this.
_classes_written: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def dump(value: Any) -> bytes:
    try:
        return json.dumps(_encode(value), separators=(",", ":")).encode()
    except (RecursionError, ValueError) as error:
        raise Unstorable(f"it cannot be written: {error}") from None


def load(data: bytes) -> Any:
    try:
        return _decode(json.loads(data))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Unstorable(f"it cannot be rebuilt: {error!r}") from None


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return dict(value) if hasattr(type(value), "model_construct") else None


def _encode(value: Any) -> Any:
    """Plain values stand for themselves; every other is a list that starts with its kind."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return [kind.__name__, *map(_encode, value)]
    if kind is dict:
        return ["dict", *([_encode(key), _encode(item)] for key, item in value.items())]
    if kind in _AS_TEXT:
        return [kind.__name__, _AS_TEXT[kind][0](value)]
    if kind is Unordered:
        return ["Unordered", value["texts"], value["separator"]]
    if kind is OpenText:
        return ["OpenText", _encode(value.pieces)]
    if kind is Reply:
        return ["Reply", value.to_json().decode(), dump_steps([value.step]).decode()]
    numpy = sys.modules.get("numpy")
    if (
        numpy
        and (kind is numpy.ndarray or isinstance(value, numpy.generic))
        and value.dtype.kind in "biufcSU"
    ):
        shape = value.shape if kind is numpy.ndarray else None
        return ["ndarray", value.dtype.str, shape, _encode(value.tobytes())]
    if (fields := _fields(value)) is None:
        raise Unstorable(f"a {kind.__qualname__} is not a kind of value that can be stored")
    name = f"{kind.__module__}:{kind.__qualname__}"
    _classes_written[name] = kind
    return ["object", name, _encode(fields)]


def _decode(encoded: Any) -> Any:
    match encoded:
        case ["dict", *pairs]:
            return {_decode(key): _decode(item) for key, item in pairs}
        case ["Unordered", texts, separator]:
            return Unordered(texts, separator)
        case ["OpenText", pieces]:
            return OpenText(_decode(pieces))
        case ["Reply", payload, step]:
            reply = Reply.from_json(payload)
            [reply.step] = load_steps(step)
            return reply
        case ["ndarray", dtype, shape, data]:
            import numpy

            flat = numpy.frombuffer(_decode(data), dtype).copy()
            return flat[0] if shape is None else flat.reshape(shape)
        case ["object", name, fields]:
            return _rebuild(name, _decode(fields))
        case [kind, text] if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](text)
        case [kind, *items]:
            return _COLLECTIONS[kind](map(_decode, items))
    return encoded


def _rebuild(name: str, fields: dict[str, Any]) -> Any:
    """Only records of classes that the program has already imported."""
    module, _, path = name.partition(":")
    kind: Any = _classes_written.get(name) or reduce(getattr, path.split("."), sys.modules[module])
    if issubclass(kind, enum.Enum):
        return kind(fields["value"])
    if issubclass(kind, tuple) and tuple(fields) == getattr(kind, "_fields", None):
        return tuple.__new__(kind, fields.values())
    if hasattr(kind, "model_construct") and fields.keys() >= kind.model_fields.keys():
        return kind.model_construct(**fields)
    if [field.name for field in dataclasses.fields(kind)] != list(fields):
        raise TypeError(f"the fields of {name} have changed")
    value = object.__new__(kind)
    for field, item in fields.items():
        object.__setattr__(value, field, item)
    return value
