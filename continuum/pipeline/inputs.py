"""Python's ways to give an image or a schema, made into the JSON that is keyed and sent."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from continuum.context.media import MAX_IMAGE_BYTES
from continuum.errors import InvalidRequest, describe
from continuum.sizes import format_size
from continuum.wire.schemas import closed

_SIGNATURES = re.compile(
    rb"(?s)(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)"
)
_LISTS = (list, tuple)
_IMAGE_SOURCES = (bytes, bytearray, memoryview, os.PathLike)


def is_plain_text(messages: object) -> bool:
    """Whether each is only a role and a text, and so has no image or other spelling to look for."""
    if type(messages) is not list:
        return False
    for message in messages:
        if (
            type(message) is not dict
            or len(message) != 2
            or type(message.get("content")) is not str
        ):
            return False
    return True


def inline_images(messages: Sequence[Any]) -> Sequence[Any]:
    """Bytes and paths in `image_url` parts become data URLs, so that a key holds the content.

    Text is never taken for a path: it may come from a client of the server.
    """
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("content"), _LISTS):
            return [_message(each, index) for index, each in enumerate(messages)]
    return messages


def _message(message: Any, index: int) -> Any:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), _LISTS):
        return message
    return {**message, "content": [_part(part, index, n) for n, part in enumerate(parts)]}


def _part(part: Any, index: int, number: int) -> Any:
    if not isinstance(part, dict) or part.get("type") != "image_url":
        return part
    link = part.get("image_url")
    link = link if isinstance(link, dict) else {"url": link}
    if not isinstance(source := link.get("url"), _IMAGE_SOURCES):
        return part
    url = _data_url(source, f"the image in messages[{index}].content[{number}]")
    return {**part, "image_url": {**link, "url": url}}


def _data_url(source: bytes | bytearray | memoryview | os.PathLike[str], what: str) -> str:
    if isinstance(source, os.PathLike):
        try:
            with Path(source).open("rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"{what} cannot be read: {error}") from None
    if len(content := bytes(source)) > MAX_IMAGE_BYTES:
        raise InvalidRequest(f"{what} is over the limit of {format_size(MAX_IMAGE_BYTES)}")
    if (kind := _SIGNATURES.match(content)) is None:
        raise InvalidRequest(f"{what} is not one of PNG, JPEG, WEBP, GIF")
    return f"data:image/{kind.lastgroup};base64,{base64.b64encode(content).decode()}"


def plain_format(response_format: Any) -> Any:
    """A pydantic class becomes its JSON schema, so that editing the class is a miss."""
    if not isinstance(response_format, type):
        return response_format
    if not hasattr(response_format, "model_json_schema"):
        raise InvalidRequest(
            f"response_format must be a dict or a pydantic class, not {response_format.__name__}"
        )
    return _format_of(response_format)


@lru_cache(maxsize=256)
def _format_of(model: Any) -> dict[str, Any]:
    try:
        schema = model.model_json_schema()
    except Exception as error:
        raise InvalidRequest(
            f"response_format: {model.__name__} has no JSON schema: {describe(error)}"
        ) from error
    name = re.sub(r"[^\w-]", "_", model.__name__, flags=re.ASCII)[:64]  # as OpenAI requires
    return {"type": "json_schema", "json_schema": {"name": name, "schema": closed(schema)}}
