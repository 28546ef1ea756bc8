"""Runs the nodes that do work, tools and LLM calls, through the journal and the memo."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from continuum.calls import Reply
from continuum.errors import StoreError, warn
from continuum.graph import values
from continuum.graph.fingerprints import Opaque, fingerprint
from continuum.graph.host import Host
from continuum.graph.nodes import Node, Tool
from continuum.keys import digest


def journalled(
    host: Host, run_id: str | None, node: Node, inputs: Any, work: Callable[[], Any]
) -> Any:
    """The value that this run has journalled for the node and these inputs, or else `work()`."""
    if run_id is None:
        return work()
    key = digest(run_id, node.name, node.origin, fingerprint(inputs, lenient=True))
    if (entry := host.read_journal(key)) is not None:
        with suppress(values.Unstorable):
            return values.load(entry)
        if isinstance(node, Tool) and not node.pure:
            raise StoreError(
                f"it has already finished in run {run_id!r}, but its value could not be kept. "
                "Give the value in `inputs`, or use another run_id to run the tool again."
            )
    value = work()
    try:
        entry = values.dump(value)
    except values.Unstorable as error:
        entry = b""
        warn(f"the value of node {node.name!r} is not journalled: {error}")
    host.write_journal(key, entry, value if isinstance(value, Reply) else None)
    return value


def run_tool(host: Host, node: Tool, arguments: tuple[Any, ...]) -> Any:
    def call() -> Any:
        result = node.function(*arguments)
        return host.resolve(result) if inspect.isawaitable(result) else result

    if not node.pure:
        return call()
    try:
        arguments_key = fingerprint(arguments)
        key = digest(fingerprint(node.function), arguments_key)
    except Opaque as error:
        warn(f"pure tool {node.name!r} is not memoised: {error}")
        return call()
    if (entry := host.recall_tool(key)) is not None:
        with suppress(values.Unstorable):
            return values.load(entry)
    value = call()
    try:
        entry = values.dump(value)
        # A tool that logs its calls or fills a cache of its own has just changed its own key.
        for each in {key, digest(fingerprint(node.function), arguments_key)}:
            host.remember_tool(each, entry)
    except (values.Unstorable, Opaque) as error:
        warn(f"pure tool {node.name!r} is not memoised: {error}")
    return value
