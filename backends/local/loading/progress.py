"""Bars on a terminal's standard error, for the work on large files."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

LARGE_BYTES = 2**26
DELAY_SECONDS = 0.5
"""Work that ends sooner shows nothing."""

Reader = Callable[[int | None], Any]


class Progress:
    """The bar goes when all is done, or when this is dropped."""

    def __init__(self, description: str, total_bytes: int) -> None:
        self._description, self._total_bytes = description, total_bytes
        self._is_shown = total_bytes >= LARGE_BYTES and bool(sys.stderr and sys.stderr.isatty())
        self._bar: Any = None

    def advance(self, size_bytes: int) -> None:
        if not self._is_shown:
            return
        if self._bar is None:
            from huggingface_hub.utils.tqdm import tqdm

            style = {"unit": "B", "unit_scale": True, "leave": False, "delay": DELAY_SECONDS}
            self._bar = tqdm(desc=self._description, total=self._total_bytes, **style)  # type: ignore[no-untyped-call]
        self._bar.update(size_bytes)
        if self._bar.n >= self._total_bytes:
            self._bar.close()


def with_progress(readers: Mapping[str, tuple[Reader, int]]) -> dict[str, Reader]:
    """Each comes with its tensor's bytes. Those that a load may leave unread do not count."""
    optional = {each for each in readers if {"mtp", "visual"} & set(each.split("."))}
    unread = {each: size for each, (_, size) in readers.items() if each not in optional}
    progress = Progress("Loading the weights", sum(unread.values()))

    def read(tensor: str, index: int | None) -> Any:
        weight = readers[tensor][0](index)
        progress.advance(unread.pop(tensor, 0))
        return weight

    return {each: partial(read, each) for each in readers}
