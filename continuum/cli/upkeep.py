"""Commands that check, shrink and size a store."""

from __future__ import annotations

from typing import Annotated

import typer

from continuum.cli.console import (
    DEFAULT_STORE,
    JsonFlag,
    StoreArgument,
    StoreOption,
    print_json,
    print_table,
    progress,
    say,
)
from continuum.sizes import format_size, parse_size


def check(
    path: StoreArgument = None,
    store: StoreOption = DEFAULT_STORE,
    fix: Annotated[
        bool, typer.Option("--fix", help="Save all that can be read, and drop the rest.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Verify every row and tensor against its checksum. Exits with 1 if damage remains."""
    from continuum.store.check import check_at

    with progress() as bar:
        task = bar.add_task("Reading tensors", total=None)
        findings = check_at(path or store, fix=fix, on_row=lambda: bar.advance(task))
    is_sound = findings.fixed or not findings.problems
    if as_json:
        print_json({"ok": is_sound, **vars(findings)})
    else:
        for problem in findings.problems:
            say(problem, "red")
        count = len(findings.problems)
        found = f"{count} problem{'s' * (count != 1)}" if count else "no damage"
        if findings.fixed:
            found += ", now dropped"
        elif findings.problems:
            found += "; `continuum check --fix` drops what is damaged, and saves the rest"
        say(f"Checked {findings.checked.total():,} rows and their tensors: {found}.")
        if findings.kept_aside:
            num_replies = findings.checked["replies"]
            say(f"Saved {num_replies:,} replies. The damaged file is now {findings.kept_aside}.")
        if findings.orphans:
            say(f"{findings.orphans} harmless files of interrupted writes are left for prune.")
    if not is_sound:
        raise typer.Exit(1)


def prune(
    path: StoreArgument = None,
    store: StoreOption = DEFAULT_STORE,
    disk: Annotated[
        str | None, typer.Option(help="Evict down to this size, tensors first.")
    ] = None,
    namespace: Annotated[str | None, typer.Option(help="Forget all of this namespace.")] = None,
    model: Annotated[str | None, typer.Option(help="Forget all of this model.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Drop what has expired or was left half written, and give the space back."""
    from continuum import Session
    from continuum.store.store import UNLIMITED, Store

    disk_bytes = parse_size(disk, "--disk") if disk else UNLIMITED
    with Store.open(path or store, readonly=True) as before:
        size_before = before.database.size_bytes()
    with Session.open(path or store, disk=UNLIMITED) as session:
        if namespace is not None:
            session.forget(namespace=namespace)
        if model is not None:
            session.forget(model=model)
    with Store.open(path or store, disk_bytes) as opened:  # opening trims
        opened.collect_orphans(wait=True)
        opened.database.compact()
        size_after = opened.database.size_bytes()
    if as_json:
        print_json({"bytes_before": size_before, "bytes_after": size_after})
    else:
        say(f"From {format_size(size_before)} to {format_size(size_after)}.")


def simulate(
    trace: Annotated[
        str, typer.Argument(help="JSON Lines with input_length and hash_ids, as Mooncake's.")
    ],
    blocks: Annotated[int, typer.Option(min=1, help="The cache's size, in blocks of 512 tokens.")],
    as_json: JsonFlag = False,
) -> None:
    """Replay a trace through the real index and eviction order, beside LRU and the optimum."""
    from continuum.reporting import simulation

    requests = simulation.read_trace(trace)
    policies = {
        "continuum": simulation.continuum_hits,
        "lru": simulation.lru_hits,
        "optimal": simulation.optimal_hits,
    }
    with progress() as bar:
        rates = {
            name: simulation.token_hit_rate(
                requests, bar.track(hits(requests, blocks), len(requests), description=name)
            )
            for name, hits in policies.items()
        }
    if as_json:
        peers = {f"{name}_token_hit_rate": rates[name] for name in ("lru", "optimal")}
        sizes = {"requests": len(requests), "blocks": blocks}
        print_json({**sizes, "token_hit_rate": rates["continuum"], **peers})
    else:
        rows = ((name, f"{rate:.1%}") for name, rate in rates.items())
        print_table(
            f"{len(requests):,} requests, {blocks:,} blocks", ("policy", ">token hit rate"), rows
        )
