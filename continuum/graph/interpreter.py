"""What each kind of node means. A node's evaluation is a coroutine that the scheduler drives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from continuum.calls import Reply
from continuum.errors import InvalidRequest, NodeError, warn
from continuum.graph import prompts
from continuum.graph.builder import Graph, Part
from continuum.graph.fingerprints import fingerprint
from continuum.graph.host import Host, LlmWork, Outline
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
    as_text,
    nodes_in,
    substitute,
)
from continuum.graph.scheduler import Evaluation, Need, Scheduler, Work
from continuum.graph.work import journalled, run_tool
from continuum.keys import digest

FORECAST_NODES = 32
WAITING_NODES = 512
"""How far ahead the order of unordered texts looks."""


def run_graph(
    graph: Graph, inputs: Mapping[Any, Any] | None, run_id: str | None, host: Host
) -> list[Any]:
    if not isinstance(graph, Graph):
        raise InvalidRequest(f"expected a Graph, not {graph!r:.80}")
    if not graph.outputs:
        raise InvalidRequest("the graph has no outputs; name them with g.output")
    if run_id is not None and not (isinstance(run_id, str) and run_id):
        raise InvalidRequest(f"run_id must be text, not {run_id!r:.80}")
    return _Run(graph, _given_values(graph, inputs), run_id, host).result()


def _given_values(graph: Graph, inputs: Mapping[Any, Any] | None) -> dict[str, Any]:
    if not isinstance(inputs, Mapping | None):
        raise InvalidRequest(f"inputs must be a dict of node names to values, not {inputs!r:.80}")
    given = {}
    for key, value in (inputs or {}).items():
        if isinstance(key, Node) and graph.nodes.get(key.name) is not key:
            raise InvalidRequest(f"unknown input: {key!r} belongs to another graph")
        name = key.name if isinstance(key, Node) else key
        if name in given:
            raise InvalidRequest(f"the input {name!r} is given twice")
        given[name] = value
    _check_names(given, Part(nodes=dict(graph.nodes)))
    return given


def _check_names(given: Iterable[Any], part: Part) -> None:
    """Every given name under the part's prefix must be its node, or lie within one."""
    builders = tuple(
        f"{n}[" for n, node in part.nodes.items() if isinstance(node, Map | Loop | Branch)
    )
    for name in given:
        is_known = name in part.nodes or (isinstance(name, str) and name.startswith(builders))
        if not is_known and str(name).startswith(part.prefix):
            raise InvalidRequest(f"unknown input {name!r}; the nodes are: {', '.join(part.nodes)}")


class _Run:
    def __init__(self, graph: Graph, given: dict[str, Any], run_id: str | None, host: Host) -> None:
        self._graph, self._given, self._run_id, self._host = graph, given, run_id, host
        self._sources: dict[Node, frozenset[bytes]] = dict.fromkeys(
            graph.nodes.values(), frozenset()
        )
        """For each node of this run, the keys of the replies that its value comes from."""
        self._coming: dict[Llm, None] = {}
        self._ready: dict[Llm, Outline] = {}
        """Those that only wait for their turn."""
        self._scheduler = Scheduler(self._evaluate, host, partial(host.foresee, self._forecast))
        self._values = self._scheduler.values

    def result(self) -> list[Any]:
        outputs = self._graph.outputs
        self._check_inputs(outputs)
        try:
            with self._host.running(self._run_id):
                self._scheduler.run(outputs)
        finally:
            self._coming.clear()
            self._host.foresee(self._forecast)
        return [self._values[node] for node in outputs]

    def _check_inputs(self, outputs: list[Node]) -> None:
        """Finds a missing input before any work is done, unless a build or branch hides it."""
        waiting, seen = list(outputs), set(outputs)
        while waiting:
            node = waiting.pop()
            self._check_node(node)
            if node.name not in self._given:
                waiting += (fresh := set(node.needs()) - seen)
                seen |= fresh

    def _check_node(self, node: Node) -> None:
        if node not in self._sources:
            raise InvalidRequest(f"{node!r} belongs to another graph")
        if isinstance(node, Input) and node.name not in self._given:
            raise InvalidRequest(f"missing input {node.name!r}")

    def _resolve(self, value: Any) -> Any:
        return substitute(value, self._values.__getitem__)

    def _evaluate(self, node: Node) -> Evaluation:
        self._check_node(node)
        value = (
            self._given[node.name] if node.name in self._given else (yield from self._compute(node))
        )
        if isinstance(value, Reply) and value.step.key and isinstance(node, Llm | Input):
            self._sources[node] = frozenset([bytes.fromhex(value.step.key)])
        return value

    def _need(self, node: Node, nodes: Iterable[Node], tolerant: bool = False) -> Evaluation:
        yield Need(needed := list(nodes), tolerant)
        self._sources[node] = self._sources[node].union(*(self._sources.get(n, ()) for n in needed))

    def _compute(self, node: Node) -> Evaluation:
        if isinstance(node, Llm):
            self._coming[node] = None
        yield from self._need(node, node.needs())
        match node:
            case Prompt():
                return prompts.render(node, self._values.__getitem__)
            case Llm():
                return (yield self._llm(node))
            case Tool():
                return (yield self._tool(node))
            case Recall():
                query = as_text(self._resolve(node.query))
                recall = partial(self._host.recall, query, node.k)
                found = yield Work(
                    lambda _: journalled(self._host, self._run_id, node, query, recall)
                )
                self._sources[node] |= {bytes.fromhex(memory.key) for memory in found}
                return found
            case Map():
                return (yield from self._map(node))
            case Branch():
                return (yield from self._branch(node))
            case Loop():
                return (yield from self._loop(node))

    def _llm(self, node: Llm) -> Work:
        messages = prompts.messages_of(node, self._values.__getitem__)
        options = self._resolve(node.options)
        self._ready[node] = messages, options

        def forecast() -> list[Outline]:
            # Its own template comes first: later runs will share the fixed text.
            return [*self._outlines([node], {}), *self._forecast()]

        def call(on_dispatch: Callable[[], object]) -> Any:
            self._coming.pop(node, None)
            self._ready.pop(node, None)
            frame, sources = prompts.frame_of(node, self._values.__getitem__), self._sources[node]
            work = LlmWork(
                node.name, messages, options, frame, sources, forecast, on_dispatch, self._waiting
            )
            asked = (messages, {name: value for name, value in options.items() if name != "accept"})
            return journalled(self._host, self._run_id, node, asked, partial(self._host.call, work))

        return Work(call, is_in_order=True)

    def _tool(self, node: Tool) -> Work:
        run = partial(run_tool, self._host, node, self._resolve(node.arguments))
        # A constant list or object may be what the tool acts on, and would differ on a rerun.
        constants = [a for a in node.arguments if isinstance(a, str | int | float | bytes)]
        inputs = (constants, [self._values[source] for source in node.needs()])
        return Work(lambda _: journalled(self._host, self._run_id, node, inputs, run))

    def _build(self, node: Node, label: object, build: Callable[..., Any], *values: Any) -> Any:
        origin = digest(node.origin, fingerprint(values, lenient=True)) if self._run_id else b""
        part = Part(f"{node.name}[{label}]/", origin)
        result = self._graph.expand(part, build, *values)
        _check_names(self._given, part)
        self._sources |= dict.fromkeys(part.nodes.values(), self._sources[node])
        return result

    def _map(self, node: Map) -> Evaluation:
        items = self._resolve(node.items)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InvalidRequest(f"the items must be a list, not {items!r:.80}")
        results = []
        for index, item in enumerate(items):
            try:
                results.append(self._build(node, index, node.build, item))
            except Exception as error:
                if not node.collects_errors:
                    raise
                results.append(self._scheduler.blame(node, error))
        yield from self._need(node, nodes_in(results), tolerant=node.collects_errors)
        errors = self._scheduler.errors
        failures = (next((errors[n] for n in nodes_in(r) if n in errors), None) for r in results)
        return [failure or self._resolve(r) for failure, r in zip(failures, results, strict=True)]

    def _branch(self, node: Branch) -> Evaluation:
        value = self._resolve(node.condition)
        if node.predicate:
            value = node.predicate(value)
        elif isinstance(value, Reply):
            warn(
                f"branch {node.name!r} takes `then` for any reply that is not empty, even 'no'; "
                "give it predicate=lambda reply: reply.text.lower().startswith('yes')"
            )
            value = value.text.strip() or value.tool_calls
        label = "then" if value else "otherwise"
        side = getattr(node, label)
        result = self._build(node, label, side) if callable(side) else side
        yield from self._need(node, nodes_in(result))
        return self._resolve(result)

    def _loop(self, node: Loop) -> Evaluation:
        state = self._resolve(node.initial)
        for iteration in range(node.max_iterations):
            result = self._build(node, iteration, node.build, state)
            yield from self._need(node, nodes_in(result))
            if node.until(state := self._resolve(result)):
                return state
        raise NodeError(
            f"`until` was still false after max_iterations={node.max_iterations} rounds"
        )

    def _forecast(self) -> list[Outline]:
        """Called from other threads, and only when a backend has a use for it."""
        return self._outlines(islice(self._coming.copy(), FORECAST_NODES), self._values)

    def _waiting(self) -> dict[str, Outline]:
        return {node.name: own for node, own in islice(self._ready.copy().items(), WAITING_NODES)}

    def _outlines(self, nodes: Iterable[Llm], known: Mapping[Node, Any]) -> list[Outline]:
        outlines: list[Outline] = []
        for node in nodes:
            with suppress(Exception):  # if it is a real fault, the node will fail in its turn
                options = substitute(node.options, known.__getitem__)
                outlines.append((prompts.outline(node, known), options))
        return outlines
