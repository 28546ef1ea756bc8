"""Commands that read a store's history. None of them changes the store."""

from __future__ import annotations

import heapq
import time
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import typer

from continuum import InvalidRequest
from continuum.cli.console import (
    DEFAULT_STORE,
    JsonFlag,
    PriceOption,
    StoreArgument,
    StoreOption,
    print_json,
    print_table,
    say,
)
from continuum.prices import Prices
from continuum.sizes import format_size

Since = Annotated[str | None, typer.Option(help="From this time: 24h, 7d or an ISO date.")]
Until = Annotated[str | None, typer.Option(help="Up to this time.")]
MAX_ROWS = 20


def _window(since: str | None, until: str | None) -> tuple[float, float]:
    from continuum.reporting.stats import parse_time

    return parse_time(since, time.time()) if since else 0, parse_time(
        until, time.time()
    ) if until else 1e18


def stats(
    path: StoreArgument = None,
    store: StoreOption = DEFAULT_STORE,
    by: Annotated[
        list[str] | None,
        typer.Option(help="tier, model, name, site, namespace, reason or run; may be repeated."),
    ] = None,
    since: Since = None,
    until: Until = None,
    prices: PriceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what was reused and saved, and what the store holds."""
    from continuum.reporting.page import format_duration
    from continuum.reporting.repricing import PricedHistory
    from continuum.reporting.stats import GROUPINGS, collect
    from continuum.store.store import Store

    groupings = by or (GROUPINGS if as_json else ("tier", "reason"))
    with Store.open(path or store, readonly=True) as opened:
        found = collect(PricedHistory(opened, Prices(prices), *_window(since, until)), groupings)
    if as_json:
        print_json(found.to_dict())
        return
    has_money = found.totals.money.cost is not None
    for grouping, group in found.groups.items():
        shown = sorted(group.items(), key=lambda item: item[1].weight, reverse=True)[:MAX_ROWS]
        rows = [
            [label or "(none)", f"{t.calls:,}"]
            + [f"{t.tokens_saved:,}", f"{t.total_tokens:,}"] * (not has_money)
            + [f"{t.token_reduction_ratio:.1%}", format_duration(t.seconds_saved)]
            + t.money.figures() * has_money
            for label, t in [*shown, *[("all calls", found.totals)] * (grouping != "reason")]
        ]
        tokens = [">reused"] if has_money else [">tokens saved", ">of", ">share"]  # to fit a line
        columns = [grouping, ">calls", *tokens, ">time saved"]
        title = f"By {grouping}" + f", the largest {MAX_ROWS} of {len(group):,}" * (
            len(group) > MAX_ROWS
        )
        print_table(title, columns + [">spent", ">saved", ">discount"] * has_money, rows)
    held = [
        (t.tier, f"{t.entries:,}", format_size(t.bytes), f"{found.evictions[t.tier]:,}")
        for t in found.stored
    ]
    held += [
        (f"{tier} (memory)", "", "", f"{found.evictions[tier]:,}")
        for tier in ("prefix_kv", "gdn_state")
    ]
    print_table("Stored", ("tier", ">entries", ">size", ">evicted"), held)
    if found.totals.calls:
        say(found.totals.money)


def explain(
    step: Annotated[
        str | None,
        typer.Argument(help="A step's id or name; else the first miss of the last run with one."),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonFlag = False,
) -> None:
    """Say which tier served a stored step, or why each did not."""
    from continuum.metrics.explain import Explainer
    from continuum.reporting.repricing import PricedHistory
    from continuum.store.rows.history import History
    from continuum.store.store import Store

    with Store.open(store, readonly=True) as opened:
        history = History(opened)
        logged = history.find(step) if step else None
        like = (
            s
            for s in history.steps()
            if (s.node_name == step if step else s.served_by == "backend")
        )
        if not (
            found := [logged.step]
            if logged
            else heapq.nlargest(1, like, key=attrgetter("started_at"))
        ):
            raise InvalidRequest(
                f"{opened.name} has no " + (f"step {step!r}" if step else "miss on record")
            )
        record = found[0]
        if not step:  # the misses after it may only follow from it
            misses = (s for s in history.steps() if s.run == record.run)
            record = min(
                (s for s in misses if s.served_by == "backend"), key=attrgetter("started_at")
            )
        PricedHistory(opened, Prices()).price(record)
        record.explainer = Explainer(history)
        if as_json:
            print_json({**record.to_dict(), "explanation": record.explain()})
        else:
            say(f"{record.id} {record.explain()}")


def report(
    path: StoreArgument = None,
    store: StoreOption = DEFAULT_STORE,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("continuum-report.html"),
    since: Since = None,
    until: Until = None,
    prices: PriceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page about a store's runs."""
    from continuum.reporting.page import render
    from continuum.reporting.repricing import PricedHistory
    from continuum.store.store import Store

    with Store.open(path or store, readonly=True) as opened:
        if output.resolve() == opened.path:
            raise InvalidRequest("--output would overwrite the store")
        page = render(PricedHistory(opened, Prices(prices), *_window(since, until)))
    try:
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InvalidRequest(f"{output} cannot be written: {error.strerror}") from error
    if as_json:
        print_json({"output": str(output)})
    else:
        say(f"Wrote {output}")
