"""Which entries a forgetting covers, and which work began before it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")


class Scope(NamedTuple):
    kind: Literal["key", "namespace", "model", "all"]
    subject: str = ""
    """A reply's key in hex, a namespace, or a model's identity."""

    def covers(self, key: bytes, namespace: str, model: str) -> bool:
        if self.kind == "key":
            return key.hex() == self.subject
        return self.kind == "all" or self.subject == (model if self.kind == "model" else namespace)


class Moment:
    """A link in the chain of a session's forgettings. Whoever holds it finds all later ones."""

    later: tuple[Scope, Moment] | None = None


@dataclass(slots=True)
class Origin:
    """When work began, and whose it is: it may write nothing that was forgotten since."""

    moment: Moment
    store: object
    invalidation: int
    """The newest of that store's invalidations, by which other processes' forgettings are dated."""
    namespace: str
    model: str = ""
    key: bytes = b""
    refused_for: Scope | None = None
    """Set by the store."""

    def scopes(self) -> tuple[Scope, ...]:
        owners = Scope("namespace", self.namespace), Scope("model", self.model)
        return *owners, Scope("key", self.key.hex())

    def forgotten(self) -> Scope | None:
        """The forgetting that covers it, as far as this process knows."""
        later = self.moment.later
        while later and not later[0].covers(self.key, self.namespace, self.model):
            later = later[1].later
        return later[0] if later else self.refused_for

    def run(self, work: Callable[[], T]) -> T:
        """Makes this the origin of all that the work writes, in any store."""
        context = copy_context()
        context.run(current_origin.set, self)
        return context.run(work)


current_origin: ContextVar[Origin | None] = ContextVar("continuum_origin", default=None)
