"""From templates and node values to text and messages."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from continuum.calls import Reply
from continuum.errors import InvalidRequest
from continuum.graph.nodes import Llm, Node, Prompt, as_text, substitute
from continuum.protocols import UNKNOWN
from continuum.unordered import is_unordered


class OpenText(str):
    """A prompt with unordered texts in it. As a string it has them as given; a call may choose."""

    pieces: list[Any]

    def __new__(cls, pieces: list[Any]) -> Self:
        text = super().__new__(cls, "".join(map(as_text, pieces)))
        text.pieces = pieces
        return text

    def __getnewargs__(self) -> tuple[list[Any]]:  # type: ignore[override]
        return (self.pieces,)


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


def _pieces(value: Any) -> Iterator[Any]:
    """`as_text`, in pieces, of which the unordered ones are left as they are."""
    if isinstance(value, OpenText):
        yield from value.pieces
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from ["\n\n"] * bool(index)
            yield from _pieces(item)
    else:
        yield dict(value) if is_unordered(value) else as_text(value)


def _joined(pieces: list[Any]) -> str:
    return OpenText(pieces) if any(map(is_unordered, pieces)) else "".join(pieces)


def _content(value: Any) -> str | list[Any]:
    text = _joined([*_pieces(value)])
    return text.pieces if isinstance(text, OpenText) else text


def render(prompt: Prompt, value_of: Callable[[Node], Any]) -> str:
    return _joined([piece for text in render_parts(prompt, value_of) for piece in _pieces(text)])


def render_parts(prompt: Prompt, value_of: Callable[[Node], Any]) -> list[str]:
    """The fixed text and the slot's text of each part, in turn."""
    texts = []
    for text, slot, spec in prompt.parts:
        value = "" if slot is None else substitute(prompt.slots[slot], value_of)
        if value is UNKNOWN or not spec:
            value = _joined([*_pieces(value)])
        elif any(map(is_unordered, _pieces(value))):
            raise InvalidRequest(f"the slot {slot!r} is unordered, and so takes no format")
        else:
            value = format(value if isinstance(value, int | float) else as_text(value), spec)
        texts += [text, value]
    return texts


def messages_of(node: Llm, value_of: Callable[[Node], Any]) -> list[Any]:
    system, prompt = substitute(node.system, value_of), substitute(node.prompt, value_of)
    head = [] if system is None else [{"role": "system", "content": _content(system)}]
    items = _flattened(prompt) if isinstance(prompt, list | tuple) else []
    if not any(isinstance(item, Mapping) and "role" in item for item in items):
        if isinstance(node.prompt, list | tuple):
            return [*head, *items]  # meant as messages: the call will say what is wrong with them
        return [*head, {"role": "user", "content": _content(prompt)}]
    return [*head, *map(_message, items)]


def _flattened(items: list[Any] | tuple[Any, ...]) -> list[Any]:
    """A node among messages may stand for a whole history."""
    return [one for item in items for one in (item if isinstance(item, list | tuple) else [item])]


def _message(item: Any) -> Any:
    if isinstance(item, Reply):
        return item.message
    content = item.get("content") if isinstance(item, Mapping) else None
    if isinstance(content, str | None) and not isinstance(content, OpenText):
        return item
    if (
        isinstance(content, list)
        and content
        and all(isinstance(p, Mapping) and "type" in p for p in content)
    ):
        parts = [{**p, "text": _content(p["text"])} if "text" in p else p for p in content]
        return {**item, "content": parts}
    if isinstance(content, list) and any(map(is_unordered, content)):  # as in any other call
        return {**item, "content": [piece for each in content for piece in _pieces(each)]}
    return {**item, "content": _content(content)}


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
            return render(source, value_of)
        return known.get(source, UNKNOWN)

    messages = messages_of(node, value_of)
    return [{"role": "user", "content": m} if m is UNKNOWN else m for m in messages]
