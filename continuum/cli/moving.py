"""Commands that move a namespace's cache through a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from continuum.cli.console import DEFAULT_STORE, JsonFlag, StoreOption, err, print_json, say
from continuum.sizes import format_size, parse_size

if TYPE_CHECKING:
    from continuum.pipeline.archives import Moved

_NOUNS = {
    "memo": "replies",
    "semantic": "semantic entries",
    "layer_kv": "pages and checkpoints",
    "memory_graph": "memories",
}


def export(
    file: Annotated[Path, typer.Argument(help="The file to write.")],
    store: StoreOption = DEFAULT_STORE,
    namespace: Annotated[str, typer.Option(help="The default namespace, if left out.")] = "",
    as_json: JsonFlag = False,
) -> None:
    """Write a namespace's replies and model state to one file. The store is not changed."""
    from continuum.pipeline import archives
    from continuum.pipeline.call import check_namespace
    from continuum.store.store import Store

    with Store.open(store, readonly=True) as source, err.status("Exporting"):
        moved = archives.write(source, check_namespace(namespace), file)
    _report("Wrote", file, moved, as_json)


def import_(
    file: Annotated[Path, typer.Argument(help="What `continuum export` wrote.")],
    store: StoreOption = DEFAULT_STORE,
    disk: Annotated[str | None, typer.Option(help="Keep the store within this size.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Add an exported namespace to a store. Its replies will be served: trust its maker."""
    from continuum.pipeline import archives
    from continuum.store.store import UNLIMITED, Store

    disk_bytes = parse_size(disk, "--disk") if disk else UNLIMITED
    with (
        archives.opened(file) as source,
        Store.open(store, disk_bytes) as target,
        err.status("Importing"),
    ):
        moved = archives.merge(source, target)
    _report("Read", file, moved, as_json)


def _report(verb: str, file: Path, moved: Moved, as_json: bool) -> None:
    size_bytes = file.stat().st_size
    if as_json:
        print_json({"file": str(file), "bytes": size_bytes, **moved._asdict()})
    else:
        held = ", ".join(f"{n:,} {_NOUNS[tier]}" for tier, n in moved.entries.items() if n)
        say(f"{verb} {file} ({format_size(size_bytes)}): namespace {moved.namespace!r}, {held}.")
    if moved.num_damaged:
        say("Some entries were damaged, and were left out.", "red", console=err)
        raise typer.Exit(1)
