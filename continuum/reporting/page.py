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
NODE_WIDTH, NODE_HEIGHT, COLUMN_GAP, ROW_GAP = 150, 40, 44, 12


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
        name=store.path.name if store.path else "memory",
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
    """Places each node one column after the last that it needs. They come in order of ending."""
    steps, placed, heights = (
        {step.id: step for step in run["steps"]},
        dict[str, Any](),
        defaultdict[int, int](int),
    )
    for node in run["nodes"][:MAX_NODES]:
        needs = [placed[name] for name in dict.fromkeys(node["needs"]) if name in placed]
        column = max((other["column"] + 1 for other in needs), default=0)
        step = steps.get(node["step"])
        placed[node["name"] if run["is_graph"] else node["step"]] = node | {
            "column": column,
            "x": column * (NODE_WIDTH + COLUMN_GAP),
            "y": heights[column],
            "needs": needs,
            "record": step,
            "style": "failed" if node["error"] else step.tier if step else "plain",
            "left": 100 * (node["started_at"] - run["started_at"]) / (run["seconds"] or 1),
            "width": 100 * node["seconds"] / (run["seconds"] or 1),
        }
        heights[column] += NODE_HEIGHT + ROW_GAP
    width = len(heights) * (NODE_WIDTH + COLUMN_GAP) - COLUMN_GAP
    return {
        "placed": list(placed.values()),
        "width": max(1, width),
        "height": max(heights.values(), default=1),
    }
