"""The values of a call's arguments: literals in any model's spelling, and text typed by schema."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

ABSENT: Any = object()
KINDS = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "discriminator", "nullable"}
    | {"$defs", "definitions", "$schema", "$comment", "readOnly", "writeOnly"}
)

_JSON = json.JSONDecoder(strict=False)
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"(?i:true|false|null|none)\b")
_BARE_KEY = re.compile(r"""[^\s:,{}"'][^\n:,{}]*""")
_STRING = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
_MAX_ALTERNATIVES = 1_000


def read_json(text: str, at: int) -> tuple[Any, int]:
    """The value and where it ends. Like all readers, it raises ValueError if there is none."""
    return _JSON.raw_decode(text, _skip(text, at))


def read_literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """JSON or Python, where keys may be bare and a string may stand as it is between `quote`s."""
    at = _skip(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at := at + len(quote))
        return text[at:end], end + len(quote)
    if found := _STRING.match(text, at):
        return _unescaped(found[0]), found.end()
    if found := _WORD.match(text, at):
        return _CONSTANTS[found[0].lower()], found.end()
    if (closing := {"[": "]", "(": ")", "{": "}"}.get(text[at : at + 1])) is None:
        return read_json(text, at)
    keys, items, at = [], [], _skip(text, at + 1)
    while not text.startswith(closing, at):
        if closing == "}":
            bare = None if quote and text.startswith(quote, at) else _BARE_KEY.match(text, at)
            key, at = (bare[0].rstrip(), bare.end()) if bare else read_literal(text, at, quote)
            keys.append(str(key))
            at = _past(":", text, at)
        item, at = read_literal(text, at, quote)
        items.append(item)
        at = _skip(text, at)
        at = at if text.startswith(closing, at) else _past(",", text, at)
    return dict(zip(keys, items, strict=True)) if closing == "}" else items, at + 1


def whole_literal(text: str) -> Any:
    """ABSENT unless all of the text is one."""
    try:
        value, end = read_literal(text, 0)
    except (ValueError, RecursionError):
        return ABSENT
    return value if not text[end:].strip() and is_json(value) else ABSENT


def is_json(value: Any) -> bool:
    """Python's readers let through NaN and half of a surrogate pair."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, TypeError, RecursionError):
        return False
    return True


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _past(sign: str, text: str, at: int) -> int:
    if not text.startswith(sign, at := _skip(text, at)):
        raise ValueError(f"expected {sign}")
    return _skip(text, at + 1)


def _unescaped(quoted: str) -> str:
    try:
        return str(_JSON.decode(quoted))
    except ValueError:
        try:
            return _ESCAPE.sub(lambda found: ast.literal_eval(f'"{found[0]}"'), quoted[1:-1])
        except SyntaxError as error:
            raise ValueError(error.msg) from None


def alternatives(schema: Any, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schema as a union of those with one `type` or `const` each, where it says as much."""
    found, waiting = list[dict[str, Any]](), [schema]
    for _ in range(_MAX_ALTERNATIVES):  # references may go round in a circle
        if not waiting:
            break
        if not isinstance(each := waiting.pop(0), dict):
            found += [{}] * (each is not False)
            continue
        found += [{"type": "null"}] * (each.get("nullable") is True)
        own = {key: value for key, value in each.items() if key not in ANNOTATIONS}
        if isinstance(reference := own.pop("$ref", None), str):
            branches = [_resolved(reference, root)]
        elif key := next((k for k in ("anyOf", "oneOf") if isinstance(own.get(k), list)), None):
            branches = own.pop(key)
        elif isinstance(own.get("allOf"), list) and len(own["allOf"]) == 1:
            branches = own.pop("allOf")
        elif isinstance(own.get("enum"), list):
            branches = [{"const": value} for value in own.pop("enum")]
        elif isinstance(own.get("type"), list):
            branches = [{"type": kind} for kind in own.pop("type")]
        else:
            found.append(own)
            continue
        waiting[:0] = [_both(own, branch) for branch in branches]
    return found


def _resolved(reference: str, root: Any) -> Any:
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        root = root.get(step, {}) if isinstance(root, dict) else {}
    return root


def _both(outer: dict[str, Any], inner: Any) -> Any:
    if not isinstance(inner, dict):
        return inner and outer
    clashing = {key: value for key, value in outer.items() if inner.get(key, value) != value}
    return {**outer, **inner} | ({"allOf": [outer, {}]} if clashing else {})


def kind_of(alternative: Mapping[str, Any]) -> str | None:
    """None if it does not say."""
    if "const" in alternative:
        return KINDS[type(alternative["const"])]
    if isinstance(kind := alternative.get("type"), str):
        return kind
    parts = alternative.get("allOf")
    kinds = (kind_of(p) for p in parts if isinstance(p, dict)) if isinstance(parts, list) else ()
    return next(filter(None, kinds), "object" if "properties" in alternative else None)


def member(schema: Any, key: str, root: Mapping[str, Any]) -> tuple[Any, bool]:
    """The schema of an object's field, None if it has none, and whether the field is required."""
    found, is_required = [], False
    for each in alternatives(schema, root):
        named, required = each.get("properties"), each.get("required")
        if isinstance(named, dict) and key in named:
            found.append(named[key])
        elif isinstance(others := each.get("additionalProperties"), dict):
            found.append(others)
        is_required |= isinstance(required, list) and key in required
    return {"anyOf": found} if found else None, is_required


def typed(text: str, schema: Any, root: Mapping[str, Any], is_required: bool = True) -> Any:
    """A tag holds only text. It is a string unless the schema allows the value that it spells."""
    if schema is None:
        return text
    allowed = alternatives(schema, root)
    if any(each.get("const") == text for each in allowed):
        return text
    kinds = {kind_of(each) for each in allowed}
    if not text.strip() and not kinds & {"string", None}:
        return ABSENT if not is_required else None if "null" in kinds else text
    if (value := whole_literal(text)) is ABSENT:
        return text
    if "string" not in kinds:
        return text if isinstance(value, str) and None in kinds else value
    kind = KINDS[type(value)]
    is_allowed = kind in kinds or (kind == "integer" and "number" in kinds)
    return value if is_allowed and kind != "string" else text
