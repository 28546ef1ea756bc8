"""From a tool's schema to the grammar of its arguments, in the shape that a model writes them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from continuum.backends.local.chat.arguments import Arguments, Elements, Json, Pairs
from continuum.backends.local.chat.json_rules import json_rule
from continuum.backends.local.chat.lark import ANY, Lark, quoted, without
from continuum.backends.local.chat.markers import KEY
from continuum.backends.local.chat.values import KINDS, alternatives, kind_of
from continuum.wire.schemas import Schema

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    f"|(0[13578]|1[02])-31)|([1-9][0-9]{_LEAP}|{_LEAP}00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOST = r"[a-z0-9]+(-[a-z0-9]+)*(\.[a-z0-9]+(-[a-z0-9]+)*)+"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
}
# Bare text that the schema would type as something else.
_SPELLS = {
    "null": r"(?i:null|none)\s*",
    "boolean": r"(?i:true|false)\s*",
    "integer": r"-?[0-9][0-9.eE+-]*\s*",
    "number": r"-?[0-9][0-9.eE+-]*\s*",
    "array": r"[\[(](?s:.*)",
    "object": r"\{(?s:.*)",
}
_STRING_KEYS = {"type", "minLength", "maxLength", "pattern", "format"}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYS = {"type", "items", "minItems", "maxItems"}


class Inexpressible(Exception):
    """Only JSON's grammar can hold a value to this schema."""


def arguments_rule(lark: Lark, shape: Arguments, name: str, schema: Schema) -> str:
    """From the end of a call's head to the end of the call."""
    what = f"the parameters of the tool {name!r}"
    # This also refuses what no grammar can promise.
    as_json = json_rule(schema, what, isinstance(shape, Json) and shape.is_compact)
    if isinstance(shape, Json):
        before, after = lark.fixed(shape.before, name), lark.fixed(shape.after + shape.last, name)
        return f"{before} {lark.rule(as_json)} {after}"
    if len(whole := alternatives(schema, schema)) != 1:
        raise Inexpressible
    if isinstance(shape, Elements):
        fields = _ElementRules(lark, schema, what, shape).fields(whole[0])
        return f"{lark.fixed(shape.first, name)} {fields} {lark.fixed(shape.last, name)}"
    return _PairRules(lark, schema, what, shape).call(whole[0], name)


class _Rules:
    def __init__(self, lark: Lark, root: Schema, what: str) -> None:
        self.lark, self._root, self._what = lark, root, what
        self._named: dict[str, str] = {}

    def _alternatives(self, schema: Any) -> list[tuple[str, Schema]]:
        """With the kind of each. One that allows anything is split into all kinds."""
        found: list[tuple[str, Schema]] = []
        for each in alternatives(schema, self._root):
            if kind := kind_of(each):
                found.append((kind, each))
            else:
                found += [(kind, {**each, "type": kind}) for kind in KINDS.values()]
        if not found:
            raise Inexpressible
        return found

    def _json(self, schema: Schema) -> str:
        if re.search(r'"\$ref": "#(?!/(\$defs|definitions)/)', json.dumps(self._root)):
            raise Inexpressible
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        refers = "$ref" in json.dumps(schema)
        return self.lark.rule(json_rule(schema | shared if refers else schema, self._what))

    def _string(self, schema: Schema, *forbidden: str, unlike: Any = ()) -> str:
        """A terminal for a string with no quotes or escapes."""
        if isinstance(constant := schema.get("const"), str):
            if schema.keys() - {"const", "type"} or any(f and f in constant for f in forbidden):
                raise Inexpressible
            return quoted(constant)
        if schema.keys() - _STRING_KEYS or schema.get("format", "date") not in _FORMATS:
            raise Inexpressible
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        parts = [without(*forbidden), f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
        parts += [f"/{_FORMATS[schema['format']]}/"] if "format" in schema else []
        if pattern := schema.get("pattern"):
            inner = re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", pattern)
            has_end = re.search(r"(?<!\\)(\\\\)*\$$", inner)
            start, end = ("" if is_held else ANY for is_held in (inner[0] == "^", has_end))
            if "|" in inner and bool(start) != bool(end):
                raise Inexpressible
            inner = (inner[:-1] if has_end else inner).removeprefix("^")
            parts.append(f"({start} /({inner})/ {end})")
        parts += [rf"~/\s*{_SPELLS[kind]}/" for kind in sorted(unlike) if kind in _SPELLS]
        return " & ".join(parts)

    def _fields(
        self, schema: Schema, pair: Callable[[str, Any], str], between: str, is_sorted: bool = False
    ) -> tuple[str, bool]:
        """One field or more, if there are any, and whether there may be none."""
        named, required = schema.get("properties"), set(schema.get("required", ()))
        if schema.keys() - _OBJECT_KEYS or not isinstance(named, dict) or required - named.keys():
            raise Inexpressible
        if not named and schema.get("additionalProperties"):
            raise Inexpressible
        some = rest = ""
        for key in reversed(sorted(named, key=str.lower) if is_sorted else list(named)):
            if not re.fullmatch(r"[\w$@][\w$@. -]*(?<! )", key):
                raise Inexpressible
            one, is_optional = self.lark.rule(pair(key, named[key])), key not in required
            some = self.lark.rule(f"{one} {rest}" + f" | {some}" * bool(is_optional and some))
            rest = self.lark.rule(f"({between} {one}){'?' * is_optional} {rest}")
        return some, not required

    def _items(self, schema: Schema, item: str, between: str) -> str:
        if schema.keys() - _ARRAY_KEYS:
            raise Inexpressible
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return ""
        count = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        more = "" if most == 1 else f"({between} {item}){count}"
        return f"({item} {more}){'?' * (not least)}"

    def _nested(self, schema: Schema, build: Callable[[], str]) -> str:
        """A list or an object, which may contain itself. If it must be, it is JSON."""
        if (name := self._named.get(key := json.dumps(schema))) is None:
            name = self._named[key] = self.lark.reserve()
            try:
                body = build()
            except Inexpressible:
                body = self._json(schema)
            self.lark.define(name, body.strip() or '""')
        return name


class _PairRules(_Rules):
    def __init__(self, lark: Lark, root: Schema, what: str, shape: Pairs) -> None:
        super().__init__(lark, root, what)
        self._shape = shape

    def call(self, schema: Schema, name: str) -> str:
        shape, fixed = self._shape, self.lark.fixed
        between, last = (fixed(t[len(shape.stop) :], name) for t in (shape.between, shape.last))
        some, may_be_empty = self._fields(schema, self._pair, between, shape.is_sorted)
        ways = [f"{fixed(shape.first, name)} {some} {last}"] * bool(some)
        return f"({' | '.join(ways + [fixed(shape.empty, name)] * may_be_empty)})"

    def _pair(self, key: str, schema: Any) -> str:
        shape, lark, ways = self._shape, self.lark, []
        allowed = self._alternatives(schema)
        says_type = shape.middles["string"] != shape.middles["integer"]
        for kind, each in allowed:
            if kind == "string" and not shape.quote:
                unlike = () if says_type else {kind for kind, _ in allowed}
                forbidden = (shape.stop.strip() or shape.stop, shape.guard[0])
                text = self._string(each, *forbidden, "&" * shape.escapes_markup, unlike=unlike)
                value = lark.then(text, shape.stop)
            else:
                value = f"{self._literal(kind, each)} {lark.fixed(shape.stop)}"
            ways.append(f"{lark.fixed(shape.middles.get(kind, shape.middles['integer']))} {value}")
        return f"{lark.letters(key)} ({' | '.join(dict.fromkeys(ways))})"

    def _literal(self, kind: str, schema: Schema) -> str:
        shape, lark = self._shape, self.lark
        true, false, null = map(lark.letters, shape.constants)
        if kind == "null" or schema == {"type": "boolean"}:
            return null if kind == "null" else f"({true} | {false})"
        if kind == "string" and shape.quote != '"':
            try:
                unescaped = () if shape.own_quote else ("\\", "\n")
                text = self._string(schema, shape.quote, *unescaped)
            except Inexpressible:
                return self._json(schema)
            own = f"{lark.fixed(shape.quote)} {lark.then(text, shape.quote)}"
            return own if shape.own_quote else f"({own} | {self._json(schema)})"
        if kind in ("array", "object") and shape.own_quote:
            return self._nested(schema, lambda: self._collection(kind, schema))
        return self._json(schema)

    def _collection(self, kind: str, schema: Schema) -> str:
        def value(schema: Any) -> str:
            ways = (self._literal(*each) for each in self._alternatives(schema))
            return self.lark.rule(" | ".join(dict.fromkeys(ways)))

        def pair(key: str, schema: Any) -> str:
            return f'{self.lark.letters(key)} ":" {value(schema)}'

        if kind == "array":
            items = self._items(schema, value(schema.get("items", {})), quoted(","))
            return f'"[" {items} "]"'
        some, may_be_empty = self._fields(schema, pair, quoted(","), self._shape.is_sorted)
        return f'"{{" {some}{"?" * bool(some and may_be_empty)} "}}"'


class _ElementRules(_Rules):
    def __init__(self, lark: Lark, root: Schema, what: str, shape: Elements) -> None:
        super().__init__(lark, root, what)
        self._shape = shape

    def fields(self, schema: Schema) -> str:
        some, may_be_empty = self._fields(schema, self._element, "")
        return some + "?" * bool(some and may_be_empty)

    def _element(self, key: str, schema: Any) -> str:
        shape, lark, ways = self._shape, self.lark, []
        opening, closing = (text.replace(KEY, key) for text in (shape.opening, shape.closing))
        allowed = self._alternatives(schema)
        for kind, each in allowed:
            if kind == "string":
                tag = shape.opening.partition(KEY)[0].removesuffix("<") or "<"
                text = self._string(each, tag, unlike={kind for kind, _ in allowed})
                ways.append(lark.then(text, closing))
            else:
                ways.append(f"{self._content(kind, each)} {lark.fixed(closing)}")
        return f"{lark.fixed(opening)} ({' | '.join(dict.fromkeys(ways))})"

    def _content(self, kind: str, schema: Schema) -> str:
        def items() -> str:
            item = self.lark.rule(self._element(self._shape.item, schema.get("items", {})))
            return self._items(schema, item, "")

        if kind not in ("array", "object"):
            return self._json(schema)
        return self._nested(schema, items if kind == "array" else lambda: self.fields(schema))
