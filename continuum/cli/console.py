"""What all commands share: options, output in which users' text stays text, and errors."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import orjson
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from continuum.metrics.summary import printable

DEFAULT_STORE = "continuum.db"
_C1_CONTROLS = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
StoreOption = Annotated[
    str,
    typer.Option(
        "--store", "-s", envvar="CONTINUUM_STORE", help="A SQLite file or a postgresql:// URL."
    ),
]
PriceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--price",
        help="Dollars for a million tokens, in place of the listed price: "
        "[MODEL=]INPUT,OUTPUT[,CACHED[,WRITE[,WRITE_1H]]]; may be repeated.",
    ),
]
MaxCostOption = Annotated[
    float | None, typer.Option(help="US dollars. Once they are spent, misses fail; hits serve.")
]
PromptCacheOption = Annotated[
    bool,
    typer.Option(
        "--prompt-cache", help="Mark prefixes that come again, for the provider's own cache."
    ),
]
MaskOption = Annotated[
    list[str] | None,
    typer.Option(
        "--mask",
        help="Text to leave out of the key: timestamps, uuids, temp_paths or a regular "
        "expression; may be repeated.",
    ),
]
StoreArgument = Annotated[
    str | None, typer.Argument(metavar="[STORE]", help="The same as --store.")
]

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(text: object, style: str = "", *, console: Console = out) -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def print_json(value: Any) -> None:
    """One line. JSON escapes the C0 controls but not the C1 ones, which terminals obey too."""
    for part in _json_parts(value):
        sys.stdout.write(part.decode().translate(_C1_CONTROLS))
    sys.stdout.write("\n")
    sys.stdout.flush()


def _json_parts(value: Any) -> Iterator[bytes]:
    """A dict goes out an item at a time: it may have one for every call on record."""
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + orjson.dumps(str(key)) + b":"
            yield from _json_parts(item)
        yield b"}"
    else:
        plain = value.to_dict() if hasattr(value, "to_dict") else value
        yield orjson.dumps(plain, option=orjson.OPT_NON_STR_KEYS)


def print_table(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """A column whose name starts with ">" is aligned to the right."""
    table = Table(
        title=Text(printable(title), "bold"), title_justify="left", box=None, header_style="dim"
    )
    for name in columns:
        table.add_column(
            name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    out.print(table)
    out.print()


def progress() -> Progress:
    """On standard error, and only in a terminal."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    )
