"""The parts of prompts and replies, which the APIs shape much alike."""

from __future__ import annotations

from collections.abc import Iterator

from continuum.wire.api import Json


def parts_of(items: object) -> Iterator[Json]:
    """The messages of a prompt in any API, and the parts within them."""
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, dict):
            yield item
            for name in ("content", "output", "source", "file"):
                if name in item and not isinstance(inner := item[name], str):
                    yield from parts_of(inner)


def names_a_file(items: object) -> bool:
    return any(part.get("file_id") for part in parts_of(items))


def links_media(items: object) -> bool:
    """Whether a part gives an address, whose content may change, in place of the content."""
    for part in parts_of(items):
        for name in ("image_url", "video_url", "audio_url", "file_url", "source"):
            link = part.get(name)
            url = link.get("url") if isinstance(link, dict) else name != "source" and link
            if isinstance(url, str) and not url.startswith("data:"):
                return True
    return False


class CallNumbers:
    """For an API whose tool calls may come without ids, so that clients make up random ones.

    An id only says which result answers which call. Its number says the same in every run.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def put_in(self, holder: Json, field: str = "id") -> Json:
        """A copy, with the id in that field replaced."""
        if not holder.get(field):
            return holder
        number = self._numbers.setdefault(holder[field], len(self._numbers))
        return holder | {field: f"call_{number}"}


def tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
