"""Which entries a forgetting covers."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Scope(NamedTuple):
    kind: Literal["key", "namespace", "model", "all"]
    subject: str = ""
    """A reply's key in hex, a namespace, or a model's identity."""

    def covers(self, key: bytes, namespace: str, model: str) -> bool:
        if self.kind == "key":
            return key.hex() == self.subject
        return self.kind == "all" or self.subject == (model if self.kind == "model" else namespace)
