"""A file's digest, worked out once for each state of the file."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from continuum.backends.local.loading import progress
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.protocols import Facts

Signature = tuple[int, int, int, int]


def signature(path: str) -> Signature | None:
    """An edit may keep the size and put the old mtime back, but it cannot set the ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116 (on every call, so it skips pathlib)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_digest(path: Path, state: Signature, facts: Facts) -> str:
    key = f"sha256 of {str(path)!a} {state}"
    if known := facts.recall(key):
        return known
    is_large = state[1] >= progress.LARGE_BYTES
    content = _noted_digest(path, state) if is_large else _hash(path, state)
    facts.remember(key, content)
    return content


def _noted_digest(path: Path, state: Signature) -> str:
    """Noted in the user's cache too, for a session with another store or with none."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    note = Path(HF_ASSETS_CACHE, "continuum", "sha256", digest(os.fsencode(path.resolve())).hex())

    def sealed(content: str) -> str:
        return f"{content} {digest(content, str(state)).hex()}"

    with suppress(OSError, ValueError):
        if (text := note.read_text("ascii")) == sealed(content := text.partition(" ")[0]):
            return content
    content = _hash(path, state)
    with suppress(OSError):  # a cache that cannot be written costs only time
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(sealed(content), "ascii")
    return content


def _hash(path: Path, state: Signature) -> str:
    _, size_bytes, _, changed_ns = state
    # A second edit within one tick of the file system's clock would leave the ctime as it is.
    tick_seconds = 0.02 if changed_ns % 10**9 else 2.0
    time.sleep(min(tick_seconds, max(0.0, changed_ns / 1e9 + tick_seconds - time.time())))
    content, bar = hashlib.sha256(), progress.Progress(f"Hashing {path.name:.40}", size_bytes)
    try:
        with path.open("rb") as file:
            while piece := file.read(2**20):
                content.update(piece)
                bar.advance(len(piece))
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    return content.hexdigest()
