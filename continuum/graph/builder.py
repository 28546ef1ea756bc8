"""Builds a graph. A node can use only earlier nodes, and runs only if an output needs it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from continuum.errors import InvalidRequest
from continuum.graph.nodes import (
    Branch,
    Input,
    Llm,
    Loop,
    Map,
    Node,
    Prompt,
    Recall,
    Tool,
    substitute,
)
from continuum.graph.prompts import parse_template
from continuum.sizes import check_count

N = TypeVar("N", bound=Node)


@dataclass
class Part:
    """The nodes of a graph itself, or those that one call of a `build` added."""

    prefix: str = ""
    origin: bytes = b""
    nodes: dict[str, Node] = field(default_factory=dict)


# A `build` runs during a run, perhaps during several at once, and must leave the graph as it is.
_building: ContextVar[tuple[Graph, Part] | None] = ContextVar("building", default=None)


class Graph:
    def __init__(self) -> None:
        self._root = Part()
        self._outputs: list[Node] = []

    @property
    def nodes(self) -> Mapping[str, Node]:
        return self._root.nodes

    @property
    def outputs(self) -> list[Node]:
        return list(self._outputs)

    def input(self, name: str) -> Node:
        return self._add(Input, name)

    def prompt(self, name: str | None = None, template: str | None = None, /, **slots: Any) -> Node:
        """Text from a template with `{slots}`. Braces in a slot's value are not read."""
        name = slots.pop("name", "") if name is None else name
        parts = parse_template(name, slots.pop("template", None) if template is None else template)
        for _, slot, _ in parts:
            if slot is not None and slot not in slots:
                raise InvalidRequest(f"prompt {name!r}: no value was given for the slot {slot!r}")
        return self._add(Prompt, name, parts, _frozen(slots))

    def llm(
        self,
        name: str,
        prompt: Any,
        *,
        model: str | None = None,
        system: Any = None,
        **options: Any,
    ) -> Node:
        """A call whose value is its `Reply`. The prompt is text, a node, or messages with nodes."""
        if model is not None:
            options["model"] = model
        prompt = list(prompt) if isinstance(prompt, list) else prompt
        return self._add(Llm, name, _frozen(prompt), system, _frozen(options))

    def tool(self, name: str, fn: Callable[..., Any], *args: Any, pure: bool = False) -> Node:
        """`fn(*args)`, beside whatever else is ready. Only a pure tool's result is memoised."""
        return self._add(Tool, name, _callable(name, "fn", fn), _frozen(args), pure)

    def map(
        self,
        name: str,
        build: Callable[..., Any],
        items: Any,
        *,
        on_error: Literal["raise", "collect"] = "raise",
    ) -> Node:
        """A list with, for each item, the value of what `build(item)` or `build(g, item)` returns.

        With `on_error="collect"`, a failed item's place holds its error.
        """
        if on_error not in ("raise", "collect"):
            raise InvalidRequest(f"on_error must be 'raise' or 'collect', not {on_error!r}")
        items = list(items) if isinstance(items, Iterator) else _frozen(items)
        return self._add(Map, name, _callable(name, "build", build), items, on_error == "collect")

    def branch(
        self,
        name: str,
        condition: Any,
        then: Any,
        otherwise: Any,
        *,
        predicate: Callable[[Any], object] | None = None,
    ) -> Node:
        """One of two nodes, values or builds, by `predicate(condition)`. The other is not run.

        With no predicate it goes by the truth of the condition's value.
        """
        if callable(condition):
            raise InvalidRequest(
                f"branch {name!r}: the condition must be a node; give a function as predicate="
            )
        test = None if predicate is None else _callable(name, "predicate", predicate)
        return self._add(Branch, name, condition, _frozen(then), _frozen(otherwise), test)

    def loop(
        self,
        name: str,
        build: Callable[..., Any],
        initial: Any,
        *,
        until: Callable[[Any], object],
        max_iterations: int,
    ) -> Node:
        """Rounds of `state = build(state)`, until `until(state)` holds after one.

        If it still does not after `max_iterations` rounds, the node fails with a `NodeError`.
        """
        build, until = _callable(name, "build", build), _callable(name, "until", until)
        bound = check_count(max_iterations, "max_iterations")
        return self._add(Loop, name, build, _frozen(initial), until, bound)

    def recall(self, name: str, query: Any, k: int = 5) -> Node:
        """The namespace's `k` earlier results nearest to the query, from the memory graph."""
        return self._add(Recall, name, _frozen(query), check_count(k, "k"))

    def output(self, *nodes: Node) -> None:
        """Adds to what `Session.run` returns."""
        if self._part() is not self._root:
            raise InvalidRequest("a build returns its node; it does not call g.output")
        for node in nodes:
            if not isinstance(node, Node) or self.nodes.get(node.name) is not node:
                raise InvalidRequest(f"an output must be a node of this graph, not {node!r:.80}")
        self._outputs += nodes

    def expand(self, part: Part, build: Callable[..., Any], *values: Any) -> Any:
        """Calls a `build`, whose nodes go into `part`."""
        token = _building.set((self, part))
        try:
            return build(self, *values) if _num_required(build) > len(values) else build(*values)
        finally:
            _building.reset(token)

    def _part(self) -> Part:
        building = _building.get()
        return building[1] if building and building[0] is self else self._root

    def _add(self, kind: type[N], name: str, *fields: Any) -> N:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InvalidRequest(f"a node's name must be printable text, not {name!r:.80}")
        part = self._part()
        node = kind(part.prefix + name, part.origin, *fields)
        if node.name in part.nodes:
            raise InvalidRequest(f"the graph already has a node named {node.name!r}")
        part.nodes[node.name] = node
        return node


def _frozen(value: Any) -> Any:
    """Copies the lists and dicts that hold nodes, so that later edits do not rewire the graph."""
    return substitute(value, lambda node: node)


def _callable(name: str, role: str, function: Any) -> Any:
    if not callable(function):
        raise InvalidRequest(f"node {name!r}: {role} must be callable, not {function!r:.80}")
    return function


def _num_required(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 0
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
