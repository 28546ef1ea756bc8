"""From templates and node values to text and messages."""

from __future__ import annotations

import json
import string
from collections.abc import Callable, Mapping
from typing import Any

from continuum.calls import Reply
from continuum.errors import InvalidRequest
from continuum.graph.nodes import Llm, Node, Prompt, substitute
from continuum.protocols import UNKNOWN


def parse_template(name: str, template: str) -> tuple[tuple[str, str | None, str], ...]:
    if not isinstance(template, str):
        raise InvalidRequest(f"prompt {name!r}: the template must be text, not {template!r:.80}")
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InvalidRequest(f"prompt {name!r}: {error}; write {{{{ and }}}} for braces") from None
    for _, slot, _, conversion in parts:
        if slot is not None and (not slot.isidentifier() or conversion):
            raise InvalidRequest(
                f"prompt {name!r}: {{{slot}…}} is no slot name; write {{{{ and }}}} for braces"
            )
    return tuple((text, slot, spec or "") for text, slot, spec, _ in parts)


def as_text(value: Any) -> str:
    """A reply is its text, a list its items with blank lines between, and a dict is JSON."""
    if isinstance(value, list | tuple):
        return "\n\n".join(map(as_text, value))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def render_parts(prompt: Prompt, value_of: Callable[[Node], Any]) -> list[str]:
    """The fixed text and the slot's text of each part, in turn."""
    texts = []
    for text, slot, spec in prompt.parts:
        value = "" if slot is None else substitute(prompt.slots[slot], value_of)
        is_number = spec and isinstance(value, int | float)
        texts += [
            text,
            value if value is UNKNOWN else format(value if is_number else as_text(value), spec),
        ]
    return texts


def messages_of(node: Llm, value_of: Callable[[Node], Any]) -> list[Any]:
    system, prompt = substitute(node.system, value_of), substitute(node.prompt, value_of)
    head = [] if system is None else [{"role": "system", "content": as_text(system)}]
    items = _flattened(prompt) if isinstance(prompt, list | tuple) else []
    if not any(isinstance(item, Mapping) and "role" in item for item in items):
        if isinstance(node.prompt, list | tuple):
            return [*head, *items]  # meant as messages: the call will say what is wrong with them
        return [*head, {"role": "user", "content": as_text(prompt)}]
    return [*head, *map(_message, items)]


def _flattened(items: list[Any] | tuple[Any, ...]) -> list[Any]:
    """A node among messages may stand for a whole history."""
    return [one for item in items for one in (item if isinstance(item, list | tuple) else [item])]


def _message(item: Any) -> Any:
    if isinstance(item, Reply):
        return item.message
    if not isinstance(item, Mapping) or isinstance(content := item.get("content"), str | None):
        return item
    if (
        isinstance(content, list)
        and content
        and all(isinstance(p, Mapping) and "type" in p for p in content)
    ):
        parts = [{**p, "text": as_text(p["text"])} if "text" in p else p for p in content]
        return {**item, "content": parts}
    return {**item, "content": as_text(content)}


def frame_of(node: Llm, value_of: Callable[[Node], Any]) -> tuple[str, str] | None:
    """The text around the last slot that a node fills, if the last message is a template."""
    last = node.prompt[-1] if isinstance(node.prompt, list | tuple) and node.prompt else node.prompt
    template = last.get("content") if isinstance(last, Mapping) else last
    if not isinstance(template, Prompt):
        return None
    slots = [template.slots[slot] if slot else None for _, slot, _ in template.parts]
    filled = [index for index, value in enumerate(slots) if isinstance(value, Node)]
    filled = filled or [index for index, value in enumerate(slots) if value is not None]
    try:
        texts, at = render_parts(template, value_of), 2 * filled[-1] + 1
    except LookupError:  # it has no slot, or its value was given in `inputs`
        return None
    return "".join(texts[:at]), "".join(texts[at + 1 :])


def outline(node: Llm, known: Mapping[Node, Any]) -> list[Any]:
    """The node's messages, with UNKNOWN for each value that is not among `known`."""

    def value_of(source: Node) -> Any:
        if source not in known and isinstance(source, Prompt):
            return "".join(render_parts(source, value_of))
        return known.get(source, UNKNOWN)

    messages = messages_of(node, value_of)
    return [{"role": "user", "content": m} if m is UNKNOWN else m for m in messages]
