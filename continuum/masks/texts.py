"""Which parts of a request or a reply, in any API's shape, are text that a model reads or wrote."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

_DATA = frozenset({"arguments", "args", "input", "json", "response"})
"""Within these all is a tool's own, whatever its fields are called."""
_LABEL = re.compile(
    r"(?:^|_)(?:type|role|name|model|object|status|reason|version|signature|format|url|uri"
    r"|data|bytes|images|fingerprint|encrypted_content|redacted_content|created_at|create_time)$"
)
_ID = re.compile(r"(?:^|_)id$")


@lru_cache(maxsize=1024)
def _sort_of(field: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field).lower()
    return "id" if _ID.search(words) else "label" if _LABEL.search(words) else "text"


class Rewriter(ABC):
    """Makes a copy in which each text is what `text` makes of it."""

    @abstractmethod
    def text(self, text: str, field: str) -> str: ...

    def id(self, id: str) -> str:
        """That of a call, or of a message."""
        return id

    def number(self, number: float) -> object:
        """One in a tool's arguments or result."""
        return number

    def rewritten(self, value: Any, field: str = "", is_data: bool = False) -> Any:
        kind = type(value)
        if kind is str:
            sort = "text" if is_data else _sort_of(field)
            if sort == "text":
                return self.text(value, field)
            return self.id(value) if sort == "id" and "file" not in field.lower() else value
        if kind is list:
            return [self.rewritten(item, field, is_data) for item in value]
        if kind is not dict:
            return self.number(value) if is_data and kind in (int, float) else value
        if is_data:
            return {self.text(n, ""): self.rewritten(v, "", True) for n, v in value.items()}
        if isinstance(signature := value.get("signature"), str) and signature:
            return value  # signed thinking goes back to its provider exactly as it came
        return {n: self.rewritten(v, n, n in _DATA) for n, v in value.items()}
