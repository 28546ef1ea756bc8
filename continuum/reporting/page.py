"""One self-contained HTML page about a store: no script, no request to anywhere."""

from __future__ import annotations

import bisect
import heapq
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from continuum.calls import ReuseStepRecord
from continuum.metrics.explain import Explainer
from continuum.metrics.summary import printable
from continuum.reporting import stats
from continuum.reporting.advice import best_changes
from continuum.reporting.repricing import PricedHistory
from continuum.sizes import format_size
from continuum.spending import format_dollars
from continuum.store.rows.history import History

MAX_RUNS, MAX_BARS, MAX_NODES, MAX_MISSES = 20, 60, 120, 10
MAX_CHANGES, MAX_GROUPS = 3, 8
TIERS = ("backend", "prefix_kv", "gdn_state", "memo", "semantic")
NODE_WIDTH, NODE_HEIGHT, COLUMN_GAP, ROW_GAP = 150, 40, 64, 14


def render(steps: PricedHistory) -> str:
    history = History(store := steps.store)
    summary = stats.collect(steps, ("tier", "reason", "site", "model"))
    graphs = {run["id"]: run for run in deque(history.runs(*steps.window), MAX_BARS)}
    runs, num_runs = _newest_runs(steps, graphs)
    misses = heapq.nlargest(
        MAX_MISSES,
        (step for step in steps if step.served_by == "backend"),
        key=lambda step: (
            step.cost or 0,
            step.total_tokens - step.tokens_saved + step.output_tokens,
            step.seconds,
        ),
    )
    for step in misses:
        step.explainer = Explainer(history)
    for run in runs[-MAX_RUNS:]:
        run |= _drawing(run)
    environment = Environment(
        loader=PackageLoader("continuum.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": format_size, "duration": format_duration, "moment": _moment}
    environment.filters["dollars"] = format_dollars
    return environment.get_template("page.html").render(
        name=store.path.name if store.path else store.name,
        summary=summary,
        changes=best_changes(steps, MAX_CHANGES) if summary.totals.money.cost else [],
        sites=_costliest(summary.groups["site"]),
        models=_costliest(summary.groups["model"]),
        tiers=TIERS,
        bars=runs[-MAX_BARS:],
        runs=runs[-MAX_RUNS:][::-1],
        num_runs=num_runs,
        misses=misses,
        node_width=NODE_WIDTH,
        node_height=NODE_HEIGHT,
    )


def _costliest(groups: dict[str, stats.Totals]) -> list[tuple[str, stats.Totals]]:
    return heapq.nlargest(MAX_GROUPS, groups.items(), key=lambda item: item[1].weight)


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def _run_of(step: ReuseStepRecord) -> str:
    """A graph's run is a run. So are the single calls of one session, taken together."""
    return step.id.partition("-")[0] if step.run == step.id else step.run


def _newest_runs(
    steps: Iterable[ReuseStepRecord], graphs: dict[str, Any]
) -> tuple[list[dict[str, Any]], int]:
    """Oldest first, and how many there are in all. Of their steps it keeps those to be drawn."""
    starts = {run: graph["started_at"] for run, graph in graphs.items()}
    for step in steps:
        run = _run_of(step)
        starts[run] = min(starts.get(run, step.started_at), step.started_at)
    runs: dict[str, dict[str, Any]] = {
        run: {"label": graphs.get(run, {}).get("run_id") or run, "is_graph": run in graphs}
        | {"started_at": starts[run], "seconds": 0.0, "num_calls": 0, "steps": []}
        | {"tokens": dict.fromkeys(TIERS, 0), "nodes": graphs.get(run, {}).get("nodes", [])}
        for run in sorted(starts, key=starts.__getitem__)[-MAX_BARS:]
    }
    for step in steps:
        if own := runs.get(_run_of(step)):
            own["num_calls"] += 1
            own["seconds"] = max(own["seconds"], step.started_at + step.seconds - own["started_at"])
            own["tokens"]["backend"] += step.total_tokens - step.tokens_saved
            own["tokens"][step.tier] += step.tokens_saved
            bisect.insort(own["steps"], step, key=lambda step: step.started_at)
            del own["steps"][MAX_NODES * (4 if own["is_graph"] else 1) :]
    for own in runs.values():
        ends = (node["started_at"] + node["seconds"] for node in own["nodes"])
        own["seconds"] = max([own["seconds"], *(end - own["started_at"] for end in ends)])
        own["nodes"] = own["nodes"] or [
            {"name": s.node_name, "kind": "llm", "started_at": s.started_at, "seconds": s.seconds}
            | {"needs": [], "step": s.id, "error": None}
            for s in own["steps"]
        ]
    return list(runs.values()), len(starts)


def _drawing(run: dict[str, Any]) -> dict[str, Any]:
    """Lays a run out in columns. A prompt node is drawn as the edges that pass through it."""
    steps, is_graph = {step.id: step for step in run["steps"]}, run["is_graph"]
    shown, through = list[dict[str, Any]](), dict[str, list[dict[str, Any]]]()
    for node in run["nodes"]:  # in order of ending, so each comes after those that it needs
        needs = list({id(n): n for name in node["needs"] for n in through.get(name, ())}.values())
        if node["kind"] == "prompt" and not node["error"]:
            through[node["name"]] = needs
            continue
        step, span = steps.get(node["step"]), run["seconds"] or 1
        shown.append(
            node
            | {"needs": needs, "column": max((n["column"] + 1 for n in needs), default=0)}
            | {
                "record": step,
                "style": "failed" if node["error"] else step.tier if step else "plain",
            }
            | {"left": 100 * (node["started_at"] - run["started_at"]) / span}
            | {"width": 100 * node["seconds"] / span}
        )
        through[node["name"]] = shown[-1:] * is_graph
    placed, first_use = shown[:MAX_NODES], dict[int, int]()
    for node in reversed(placed):  # each moves up to its first user, which keeps edges short
        node["column"] = first_use.get(id(node), node["column"] + 1) - 1
        for source in node["needs"]:
            first_use[id(source)] = min(first_use.get(id(source), node["column"]), node["column"])
    heights = defaultdict[int, float](float)
    for node in sorted(placed, key=lambda node: (node["column"], not node["needs"], node["name"])):
        level = min((source["y"] for source in node["needs"]), default=0)
        node["x"] = node["column"] * (NODE_WIDTH + COLUMN_GAP)
        node["y"] = max(level, heights[node["column"]])
        heights[node["column"]] = node["y"] + NODE_HEIGHT + ROW_GAP
    return {
        "placed": placed,
        "num_nodes": len(shown) if is_graph else run["num_calls"],
        "width": max((node["x"] + NODE_WIDTH for node in placed), default=1),
        "height": max(heights.values(), default=1),
    }
