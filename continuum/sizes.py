"""Byte sizes as people write them."""

from __future__ import annotations

import re

from continuum.errors import InvalidRequest

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d{1,19})?)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes from a number or a string. `"2GB"` is 2 * 10**9 and `"2GiB"` is 2 * 2**30."""
    size_bytes = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, unit, binary = match.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        size_bytes = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        size_bytes = size
    if not 1 <= size_bytes < 2**63:
        raise InvalidRequest(
            f"{name} must be a positive number of bytes or a size such as '512MB', not {size!r}"
        )
    return round(size_bytes)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:.3g} TB"


def check_count(count: object, name: str, minimum: int = 1) -> int:
    if not isinstance(count, int) or isinstance(count, bool) or count < minimum:
        raise InvalidRequest(f"{name} must be an integer of at least {minimum}, not {count!r}")
    return count
