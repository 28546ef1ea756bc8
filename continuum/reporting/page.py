"""One self-contained HTML page about a store: no script, no request to anywhere."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from continuum.calls import ReuseStepRecord
from continuum.metrics.explain import Explainer
from continuum.metrics.summary import printable
from continuum.reporting import stats
from continuum.sizes import format_size
from continuum.store.history import History
from continuum.store.store import Store

MAX_RUNS, MAX_BARS, MAX_NODES, MAX_MISSES = 20, 60, 120, 10
TIERS = ("backend", "prefix_kv", "gdn_state", "memo", "semantic")
NODE_WIDTH, NODE_HEIGHT, COLUMN_GAP, ROW_GAP = 150, 40, 64, 14


def render(store: Store, since: float, until: float, prices: Mapping[str, stats.Price]) -> str:
    history = History(store)
    summary = stats.collect(store, ("tier", "reason"), since, until, prices)
    graphs = {run["id"]: run for run in deque(history.runs(since, until), MAX_BARS)}
    runs = _group(sorted(history.steps(since, until), key=lambda step: step.started_at), graphs)
    misses = heapq.nlargest(
        MAX_MISSES,
        (step for run in runs for step in run["steps"] if step.served_by == "backend"),
        key=lambda step: (step.total_tokens - step.tokens_saved + step.output_tokens, step.seconds),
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
    return environment.get_template("page.html").render(
        name=store.path.name if store.path else store.name,
        summary=summary,
        tiers=TIERS,
        bars=runs[-MAX_BARS:],
        runs=runs[-MAX_RUNS:][::-1],
        num_runs=len(runs),
        misses=misses,
        node_width=NODE_WIDTH,
        node_height=NODE_HEIGHT,
    )


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def _group(steps: list[ReuseStepRecord], graphs: dict[str, Any]) -> list[dict[str, Any]]:
    """A graph's run is a run. So are the single calls of one session, taken together."""
    members = defaultdict[str, list[ReuseStepRecord]](list, {run: [] for run in graphs})
    for step in steps:
        members[step.id.partition("-")[0] if step.run == step.id else step.run].append(step)
    runs = []
    for run, own in members.items():
        tokens = dict.fromkeys(TIERS, 0)
        for step in own:
            tokens["backend"] += step.total_tokens - step.tokens_saved
            tokens[step.tier] += step.tokens_saved
        calls = [
            {"name": s.node_name, "kind": "llm", "started_at": s.started_at, "seconds": s.seconds}
            | {"needs": [], "step": s.id, "error": None}
            for s in own
        ]
        graph = graphs.get(run, {})
        nodes: list[Any] = graph.get("nodes") or calls
        started_at = graph.get("started_at") or own[0].started_at
        seconds = (
            max((node["started_at"] + node["seconds"] for node in nodes), default=started_at)
            - started_at
        )
        runs.append(
            {"label": graph.get("run_id") or run, "is_graph": bool(graph), "started_at": started_at}
            | {"seconds": seconds, "steps": own, "nodes": nodes, "tokens": tokens}
        )
    return sorted(runs, key=lambda run: run["started_at"])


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
        node["x"], node["y"] = (
            node["column"] * (NODE_WIDTH + COLUMN_GAP),
            max(level, heights[node["column"]]),
        )
        heights[node["column"]] = node["y"] + NODE_HEIGHT + ROW_GAP
    return {
        "placed": placed,
        "num_nodes": len(shown),
        "width": max((node["x"] + NODE_WIDTH for node in placed), default=1),
        "height": max(heights.values(), default=1),
    }
