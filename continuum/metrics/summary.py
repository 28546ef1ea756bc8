"""A few labelled figures, for a terminal or a notebook."""

from __future__ import annotations

import re
from html import escape
from typing import NamedTuple

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Users' text with its escape codes and other controls spelled out; tabs and newlines stay."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], str(text))


class Summary(NamedTuple):
    title: str
    rows: list[tuple[str, str]]

    def text(self) -> str:
        width = max((len(label) for label, _ in self.rows), default=0)
        lines = (f"  {label:<{width}}  {value}" for label, value in self.rows)
        return printable("\n".join([self.title, *lines]))

    def html(self) -> str:
        left = 'style="text-align:left"'
        rows = (
            f"<tr><th {left}>{escape(a)}</th><td {left}>{escape(b)}</td></tr>" for a, b in self.rows
        )
        return f"<table><caption {left}>{escape(self.title)}</caption>{''.join(rows)}</table>"
