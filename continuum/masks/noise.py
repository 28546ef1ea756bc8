"""What the built-in masks match, and the shorter ways in which a model quotes such a value."""

from __future__ import annotations

import re
import tempfile
from contextlib import suppress
from datetime import date

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August"),
    *("September", "October", "November", "December"),
)
_MONTH = "(?:{}|Sept)".format("|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS))
_WEEKDAY = "(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?"
_YEAR, _DAY = r"(?:19|20)\d\d", r"(?:[12]\d|3[01]|0?[1-9])"
_NTH = rf"{_DAY}(?:st|nd|rd|th)?"
_DATE = (
    rf"(?:{_YEAR}[-/](?:1[0-2]|0?[1-9])[-/]{_DAY}|{_DAY}[-/.]{_DAY}[-/.]{_YEAR}"
    rf"|{_MONTH}\.? {_NTH},? {_YEAR}|{_NTH} (?:of )?{_MONTH},? {_YEAR})(?!\d)"
)
_MINUTE, _SECOND = r"(?:[01]?\d|2[0-3]):[0-5]\d", r":[0-6]\d(?:\.\d{1,9}|,\d{3})?"
_HALF = r" ?[AaPp][Mm]\b"
_ZONE = r"(?:Z\b| ?[-+]\d\d:?\d\d\b| (?:UTC|GMT|[PMCE][SD]T|[CEW]ES?T|[BIJK]ST|AE[SD]T)\b)?"
_TIME = rf"{_MINUTE}(?:{_SECOND})?(?:{_HALF})?{_ZONE}"
_TIMESTAMP = (
    rf"(?=[\dJFMASONDTW])(?<!\d)(?<!\d[:.])(?:{_WEEKDAY} {_MONTH}  ?{_DAY} {_TIME} {_YEAR}"
    rf"|(?:{_WEEKDAY},? )?{_DATE}(?:(?:T|,? (?:at )?){_TIME})?"
    rf"|{_YEAR}[01]\d[0-3]\d[T_-][0-2]\d[0-5]\d[0-6]\dZ?|1\d{{9}}\.\d{{3,9}}"
    rf"|{_MINUTE}(?:{_SECOND}(?:{_HALF})?|{_HALF}){_ZONE})(?!:?\d)"
)
_NAMED_TIME = (
    r"(?i:time|stamp|\bnow|\bts|_at|\bepoch|\bit is|\bit's)(?: is)?[\\\"':= ]{1,8}"
    rf"(?P<value>{_TIME}|1\d{{9}}(?:\d{{3}})?(?:\.\d+)?)(?!:?\d)"
)
"""By themselves, "11:35" could be a verse and ten digits an order's number."""

_UUID = r"(?i)(?<![\da-f])[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}(?![\da-f])"

_SLASH = r"(?:\\{1,2}|/)"
_TEMPORARY_FOLDERS = (
    r"(?:/private)?/var/folders/[\w+-]+/[\w+-]+/T",
    r"(?:/private)?(?:/var)?/tmp",
    rf"[A-Za-z]:{_SLASH}Users{_SLASH}[^\\/\n\"]{{1,64}}{_SLASH}AppData{_SLASH}Local{_SLASH}Temp",
    rf"[A-Za-z]:{_SLASH}Windows{_SLASH}Temp",
)


def _temp_path() -> str:
    """Only as far as the name that is made up: what lies within that folder still counts."""
    folders = list(_TEMPORARY_FOLDERS)
    with suppress(OSError):
        if not re.match("|".join(folders), own := tempfile.gettempdir()) or own.count("/") > 1:
            folders.insert(0, _SLASH.join(map(re.escape, re.split(r"[\\/]", own))))
    return (
        rf"(?:(?<![\w.~-])|(?<=\\[nrt]))(?:{'|'.join(folders)})(?:/|(?<=Temp){_SLASH})"
        rf"(?:(?:[\w.-]+/){{0,8}}pytest-of-[\w.-]+{_SLASH}pytest-\d+(?:{_SLASH}popen-gw\d+)?"
        r"|tmp\.\w+|[\w-]+)"
    )


def patterns_of(name: str) -> list[re.Pattern[str]]:
    if name == "temp_paths":
        return [re.compile(_temp_path(), re.ASCII)]
    sources = {"timestamps": (_TIMESTAMP, _NAMED_TIME), "uuids": (_UUID,)}[name]
    return [re.compile(source, re.ASCII) for source in sources]


def parts_of(name: str, value: str) -> dict[str, str]:
    """By what they are, so that the parts of two values can be paired."""
    if name == "uuids":
        lower = value.lower()
        plain = {"lower": lower, "hex": lower.replace("-", ""), "short": lower[:8]}
        return plain | {"upper": value.upper()}
    if name == "temp_paths":
        last = re.split(r"[\\/]", value)[-1]
        return {"name": last} if re.fullmatch(r"(?=tmp|.*\d).{8,}", last) else {}
    if name != "timestamps":
        return {}
    shapes = {"date": _DATE, "second": rf"{_MINUTE}:\d\d", "minute": _MINUTE}
    parts = {part: found[0] for part, shape in shapes.items() if (found := re.search(shape, value))}
    if day := _day(parts.get("date", "")):
        month = _MONTHS[day.month - 1]
        parts |= {"iso": day.isoformat(), "month first": f"{month} {day.day}, {day.year}"}
        parts["day first"] = f"{day.day} {month} {day.year}"
    return parts


def _day(text: str) -> date | None:
    """None for 03/04/2026, which may be in March or in April."""
    numbers = [*map(int, re.findall(r"\d+", text))]
    month = next((n for n, name in enumerate(_MONTHS, start=1) if name[:3] in text), None)
    with suppress(ValueError):
        if month:
            return date(numbers[1], month, numbers[0])
        if numbers and numbers[0] > 31:
            return date(*numbers)
    return None
