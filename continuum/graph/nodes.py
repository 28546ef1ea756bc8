"""The kinds of node, and values that hold nodes."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from continuum.errors import InvalidRequest, warn
from continuum.unordered import Pending, Unordered, is_unordered


@dataclass(frozen=True, eq=False, repr=False)
class Node(Pending):
    name: str
    """Its path, which is unique in a run: `summaries[2]/summary` in item 2 of a map."""
    origin: bytes
    """A digest of the items and rounds that it was built for."""

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def needs(self) -> list[Node]:
        """The nodes whose values it needs before it can start."""
        return []

    def __repr__(self) -> str:
        return f"<{self.kind} node {self.name!r}>"

    def __bool__(self) -> bool:
        warn(
            f"{self!r} has no value yet, so `if node:` is always true; choose during the run with "
            "g.branch(name, node, then, otherwise, predicate=lambda value: ...)"
        )
        return True

    def __format__(self, spec: str) -> NoReturn:
        raise InvalidRequest(f"{self!r} has no value yet; pass it to g.prompt as a slot")


class Input(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Prompt(Node):
    parts: tuple[tuple[str, str | None, str], ...]
    """(fixed text, the slot that follows it, that slot's format)"""
    slots: dict[str, Any]

    def needs(self) -> list[Node]:
        return list(nodes_in(self.slots))


@dataclass(frozen=True, eq=False, repr=False)
class Llm(Node):
    prompt: Any
    system: Any
    options: dict[str, Any]

    def needs(self) -> list[Node]:
        return list(nodes_in((self.system, self.prompt, self.options)))


@dataclass(frozen=True, eq=False, repr=False)
class Tool(Node):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    pure: bool

    def needs(self) -> list[Node]:
        return list(nodes_in(self.arguments))


@dataclass(frozen=True, eq=False, repr=False)
class Recall(Node):
    query: Any
    k: int

    def needs(self) -> list[Node]:
        return list(nodes_in(self.query))


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    build: Callable[..., Any]
    items: Any
    collects_errors: bool

    def needs(self) -> list[Node]:
        return list(nodes_in(self.items))


@dataclass(frozen=True, eq=False, repr=False)
class Branch(Node):
    condition: Any
    then: Any
    otherwise: Any
    predicate: Callable[[Any], object] | None = None

    def needs(self) -> list[Node]:
        return list(nodes_in(self.condition))


@dataclass(frozen=True, eq=False, repr=False)
class Loop(Node):
    build: Callable[..., Any]
    initial: Any
    until: Callable[[Any], object]
    max_iterations: int

    def needs(self) -> list[Node]:
        return list(nodes_in(self.initial))


def nodes_in(value: Any) -> Iterator[Node]:
    """The nodes in a value, at any depth of lists, tuples and dicts."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, Node):
            yield value
        elif type(value) in (list, tuple, dict, Unordered) and id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(value.values() if isinstance(value, dict) else value)


def substitute(value: Any, value_of: Callable[[Node], Any]) -> Any:
    """The value with its nodes replaced. A part that holds none stays the very same object."""
    if isinstance(value, Node):
        return value_of(value)
    if next(nodes_in(value), None) is None:
        return value
    if isinstance(value, Unordered):
        return Unordered(_texts(substitute(value["texts"], value_of)), value["separator"])
    if isinstance(value, dict):
        return {key: substitute(item, value_of) for key, item in value.items()}
    return type(value)(substitute(item, value_of) for item in value)


def _texts(items: Iterable[Any]) -> Iterator[str | Node]:
    """A node in an `Unordered` may stand for several texts, as a search or a map does."""
    for item in items:
        if isinstance(item, list | tuple | Unordered):
            yield from _texts(item["texts"] if isinstance(item, Unordered) else item)
        else:
            yield item if isinstance(item, Node) else as_text(item)


def as_text(value: Any) -> str:
    """A reply is its text, a list its items with blank lines between, and a dict is JSON."""
    if isinstance(value, list | tuple):
        return "\n\n".join(map(as_text, value))
    if is_unordered(value):
        return str(value["separator"].join(value["texts"]))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
