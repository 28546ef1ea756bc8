"""Finds a format of calls by writing calls with known marks, and seeing what lies between."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from continuum.backends.local.chat.arguments import Arguments, Elements, Json, Pairs
from continuum.backends.local.chat.call_format import Call, DerivedCalls, Layout
from continuum.backends.local.chat.markers import ID, INDEX, KEY, NAME, SLOTS, Markers
from continuum.backends.local.chat.values import read_json

Write = Callable[[Sequence[Call]], str]
"""The model's own part of a turn that makes these calls. It raises ValueError if there is none."""

NAMES, IDS = ("probe_alpha", "probe_beta"), ("idprobeaa", "idprobebb")
KEYS, WORDS = ("probe_key_a", "probe_key_b"), ("ProbeValueA", "ProbeValueB")
NUMBER_KEY, NUMBER = "probe_key_n", 7351
PAIR = dict(zip(KEYS, WORDS, strict=True))
_PROPERTIES = {key: {"type": "string", "description": "A word."} for key in KEYS} | {
    NUMBER_KEY: {"type": "integer", "description": "A number."}
}
FUNCTIONS = {
    name: {
        "name": name,
        "description": "A function.",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
    }
    for name in NAMES
}
_SAMPLES: dict[str, tuple[Any, str]] = {
    "integer": (NUMBER, str(NUMBER)),
    "number": (NUMBER + 0.5, str(NUMBER)),
    "boolean": (True, '[Tt]rue(?!")'),
    "null": (None, '(?:None|null)(?!")'),
    "array": ([NUMBER], r"\[\s*7351"),
    "object": ({KEYS[1]: NUMBER}, r"\{"),
}


def with_slots(text: str) -> str:
    for marks, slot in ((NAMES, NAME), (IDS, ID)):
        text = re.sub("|".join(marks), slot, text)
    text = re.sub(r'(?<=": )\d(?=[,}])', "0", text)  # with a slot, the JSON would not parse
    return re.sub(r'(?<![\w.])(?<!": )\d(?![\w.])', INDEX, text)


def call_start(text: str) -> int:
    """Where a call of `PAIR` begins, after what opens it."""
    first_slot = min(text.index(slot) for slot in (NAME, ID) if slot in text or slot == NAME)
    return min([first_slot, *(start for start, _, _ in _objects(text))])


def _objects(text: str) -> Iterator[tuple[int, int, Any]]:
    """Those in JSON that are or contain the first call's arguments, from the outside in."""
    inner = text.index(WORDS[0])
    for brace in re.finditer(r"\{", text[:inner]):
        try:
            value, end = read_json(text, brace.start())
        except ValueError:
            continue
        if end > inner and _path_to(PAIR, value) is not None:
            yield brace.start(), end, value


def _path_to(wanted: Any, value: Any) -> tuple[str, ...] | None:
    if value == wanted or (isinstance(wanted, dict) and value == json.dumps(wanted)):
        return ()
    for key, inner in value.items() if isinstance(value, dict) else ():
        if (path := _path_to(wanted, inner)) is not None:
            return key, *path
    return None


def derive_calls(write: Write, markers: Markers, header_end: str = "") -> DerivedCalls:
    """Raises ValueError unless the format reads back what was written."""
    layout = _Derivation(write, markers).layout()
    found = DerivedCalls(replace(layout, header_end=header_end * (header_end in layout.head)))
    trial: list[Call] = [(NAMES[0], {KEYS[0]: "Two words", NUMBER_KEY: 12}), (NAMES[1], {})]
    for calls in (trial[:1], trial[1:], *([trial] if layout.separator is not None else [])):
        text = write(calls).strip()
        read, at = list[Call](), 0
        while more := found.read(text[at:], FUNCTIONS, True):
            read, at = read + more[0], at + more[1]
        if read != calls:
            raise ValueError("its calls do not read back")
    return found


class _Derivation:
    def __init__(self, write: Write, markers: Markers) -> None:
        self._write, self._markers, self._written = write, markers, ""

    def _text(self, *arguments: dict[str, Any]) -> str:
        text = self._write(list(zip(NAMES, arguments, strict=False)))
        self._written += text
        return with_slots(text)

    def layout(self) -> Layout:
        one = self._text(PAIR)
        start, objects = call_start(one), list(_objects(one))
        end = objects[0][1] if objects else one.index(WORDS[1]) + len(WORDS[1])
        opening, core, rest = one[:start], one[start:end], one[end:]
        separator = None
        try:
            _, gap, after = self._text(PAIR, PAIR).split(core)
        except ValueError:
            # All that follows belongs to the one call.
            last, closing = rest, ""
        else:
            last = self._markers.common_start(gap, after).rstrip()
            separator, closing = gap[len(last) :], after[len(last) :]
        self._closing = rest[len(last) :]
        arguments: Arguments
        if objects:
            head, arguments = one[start : objects[0][0]], _json(one, objects, last)
        else:
            head = one[start : one.rindex(NAME, 0, one.index(KEYS[0])) + 1]
            head = one[start : max(start + len(head), one.rfind(ID, 0, one.index(KEYS[0])) + 1)]
            self._skipped = len(opening + head)
            arguments = self._pairs(core[len(head) :], last)
        return Layout(
            opening, self._trigger(opening), head, arguments, separator, closing, self._written
        )

    def _trigger(self, opening: str) -> str:
        fixed = re.split(f"[{SLOTS}]", opening)[0].strip()
        if not fixed.strip("[{( \n"):
            return ""
        return self._markers.through(fixed) if self._markers.find(fixed) else fixed.split()[0]

    def _body(self, arguments: dict[str, Any]) -> str:
        """From the end of the head to the end of the call."""
        text = self._text(arguments)[self._skipped :]
        return text.rstrip().removesuffix(self._closing.strip()).rstrip()

    def _pairs(self, core: str, last: str) -> Pairs | Elements:
        first, _, rest = core.partition(KEYS[0])
        middle, _, rest = rest.partition(WORDS[0])
        between = rest.partition(KEYS[1])[0]
        if KEYS[0] in between:
            return self._elements(first, middle, between, last)
        middles, spelled = {"string": middle}, {}
        for kind, (value, pattern) in _SAMPLES.items():
            try:
                after_key = self._body({KEYS[0]: value}).partition(KEYS[0])[2]
            except ValueError:
                continue
            if found := re.search(pattern, after_key):
                middles[kind], spelled[kind] = after_key[: found.start()], found[0]
        bare = middles.setdefault("integer", middle)
        quote = middle[len(bare) :] if middle.startswith(bare) else ""
        if quote := quote * (between.startswith(quote) and last.startswith(quote)):
            between, last = between[len(quote) :], last[len(quote) :]
        if quote or bare == middle:
            middles = {"string": bare, "integer": bare}
        stop = self._markers.through(shared := self._markers.common_start(between, last))
        if not last.strip() or not (stop or quote):
            raise ValueError("nothing ends its values")
        is_python = spelled.get("boolean") == "True"
        backwards = self._body(dict(reversed(PAIR.items())))
        pairs = Pairs(
            first=first,
            middles=middles,
            between=between,
            last=last,
            empty=self._body({}),
            stop=stop,
            least=shared + self._markers.through(last[len(shared) :]),
            quote=quote,
            constants=(
                *(("True", "False") if is_python else ("true", "false")),
                spelled.get("null", "null"),
            ),
            is_sorted=backwards.index(KEYS[0]) < backwards.index(KEYS[1]),
        )
        if quote:
            return replace(pairs, is_verbatim="a\\b" in self._body({KEYS[0]: "a\\b"}))
        return self._with_markup(pairs)

    def _with_markup(self, pairs: Pairs) -> Pairs:
        value = "<Probe & value>\nend"
        written = self._body({KEYS[0]: value}).partition(KEYS[0] + pairs.middles["string"])[2]
        before, found, after = written.removesuffix(pairs.last).partition(value)
        if not found:
            return replace(pairs, escapes_markup=value in html.unescape(written))
        return replace(pairs, guard=(before, after)) if before.strip() and after.strip() else pairs

    def _elements(self, first: str, middle: str, between: str, last: str) -> Elements:
        closing = between[: between.index(KEYS[0]) + len(KEYS[0] + middle)]
        before_key = between[len(closing) :].lstrip()
        closing, opening = closing.replace(KEYS[0], KEY), before_key + KEY + middle
        listed = self._body({KEYS[0]: [WORDS[0]]}).partition(KEYS[0] + middle)[2]
        item = listed.partition(middle + WORDS[0])[0].strip().removeprefix(before_key)
        last = last.removeprefix(closing.replace(KEY, KEYS[1]))
        return Elements(first.removesuffix(before_key), opening, closing, item, last)


def _json(text: str, objects: list[tuple[int, int, Any]], last: str) -> Json:
    (start, end, outer), (inner_start, inner_end, inner) = objects[0], objects[-1]
    if inner != PAIR:  # the arguments are JSON within a string; a grammar asks for the object
        as_string = json.dumps(json.dumps(PAIR))
        inner_end = (inner_start := text.index(as_string)) + len(as_string)
    path = _path_to(PAIR, outer) or ()
    before, after = text[start:inner_start], text[inner_end:end]
    is_compact = " " not in text[inner_start:inner_end]
    return Json(before, after, _path_to(NAME, outer), path, last, is_compact)
