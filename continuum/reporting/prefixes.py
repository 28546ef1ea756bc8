"""The longest prefix that each of a run of prompts shares with any before it."""

from __future__ import annotations

from array import array
from typing import Any

from continuum.keys import common_prefix_len

LoggedRequest = tuple[list[Any], dict[str, Any]]
"""Messages and options."""


class PrefixTree:
    """A radix tree that keeps only the tokens that each prompt added."""

    def __init__(self) -> None:
        self._branches: dict[tuple[int, int, int], int] = {}
        """(a run, how far into it, the token that parts from it there) -> the run that goes on"""
        self._runs: list[array[int]] = [array("i")]

    def add(self, tokens: array[int]) -> int:
        """How many of its tokens could have been reused: never the last."""
        run, at = 0, 0
        while True:
            shared = common_prefix_len(self._runs[run], tokens[at : at + len(self._runs[run])])
            at += shared
            if at == len(tokens):
                return at - 1
            run = self._branches.setdefault((run, shared, tokens[at]), len(self._runs))
            if run == len(self._runs):
                self._runs.append(tokens[at:])
                return at
