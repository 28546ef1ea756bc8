"""A chat template that the user gives in place of a model's own."""

from __future__ import annotations

import os
import re
from pathlib import Path

from continuum.backends.local.loading.folder import read_json
from continuum.errors import InvalidRequest

_JINJA = re.compile(r"\{[{%]")
_GO = re.compile(r"\{\{-?\s*((if|range|with)\s+)?\$?\.[A-Z]")
MAX_TEMPLATE_BYTES = 2**24


def read_chat_template(given: str | os.PathLike[str]) -> str:
    """From its text, its file, or a JSON file such as tokenizer_config.json."""
    if not isinstance(given, str | os.PathLike):
        raise InvalidRequest(f"chat_template must be Jinja text or a path, not {given!r:.80}")
    text = given if isinstance(given, str) and _JINJA.search(given) else _read(Path(given))
    if not isinstance(text, str) or not _JINJA.search(text):
        raise InvalidRequest(f"chat_template {str(given)!r:.200} holds no Jinja template")
    if "{%" not in text and _GO.search(text):
        raise InvalidRequest("chat_template must be in Jinja; this is a Go template, as Ollama has")
    return text


def _read(path: Path) -> object:
    try:
        if (path := path.expanduser()).stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is too large for a template")
        is_json = path.suffix == ".json"
        return read_json(path).get("chat_template") if is_json else path.read_text("utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidRequest(
            f"chat_template is neither Jinja text nor a readable file: {error!s:.300}"
        ) from error
