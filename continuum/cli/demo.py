"""A support agent's graph, run cold, then warm, then from a new process."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Annotated, Any

import orjson
import typer
from rich.text import Text

from continuum import BackendError, BackendRegistry, Session
from continuum.cli import support_agent
from continuum.cli.console import JsonFlag, err, print_json, print_table, say
from continuum.cli.local import QuantizeOption, local_backends
from continuum.extras import require

DEFAULT_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
_PHASES = {
    "cold": ("Cold: the first ticket", support_agent.FIRST),
    "warm": ("Warm: the same ticket again", support_agent.FIRST),
    "similar": ("Warm: another ticket, and the FAQ in other words", support_agent.SECOND),
    "new_process": ("New process: the first ticket", support_agent.FIRST),
    "new_process_similar": (
        "New process: a third ticket, on model state from disk",
        support_agent.THIRD,
    ),
}
_STYLES = {
    "backend": "red",
    "prefix_kv": "blue",
    "gdn_state": "cyan",
    "memo": "green",
    "semantic": "magenta",
}


def demo(
    model: Annotated[str, typer.Option("--model", "-m")] = DEFAULT_MODEL,
    store: Annotated[
        str | None, typer.Option("--store", "-s", help="Keep the store in this file or database.")
    ] = None,
    as_json: JsonFlag = False,
    in_child: Annotated[bool, typer.Option("--in-child", hidden=True)] = False,
    quantize: QuantizeOption = None,
) -> None:
    """Watch a small support agent reuse its work, also in a second process."""
    require("the demo", "local,semantic", "torch", "sentence_transformers", "faiss")
    names = [name for name in _PHASES if name.startswith("new_process") == in_child]
    if not as_json:
        say(model + (f", quantised to {quantize.upper()} as it loads" if quantize else ""), "bold")
    with ExitStack() as stack:
        store = store or f"{stack.enter_context(tempfile.TemporaryDirectory())}/demo.db"
        phases = []
        backends = local_backends(quantize=quantize)
        with Session.open(store, backends=backends, semantic=True) as session:
            for name in names:
                if name in ("cold", "new_process_similar"):
                    with err.status("Loading the models, which a first run also downloads"):
                        _load_models(backends, model)
                with err.status("Running"):
                    phases.append(_run_phase(session, model, name))
                _show(phases[-1], as_json)
        if not in_child:
            with err.status("Starting a new process on the same store"):
                later = _in_new_process(model, store, quantize)
            for phase in later:
                _show(phase, as_json)
            phases += later
    if as_json:
        print_json({"model": model, "quantize": quantize, "phases": phases})
    else:
        saved, total = (
            sum(s[n] for p in phases for s in p["steps"]) for n in ("tokens_saved", "total_tokens")
        )
        say(
            f"{saved:,} of {total:,} prompt tokens ({saved / total:.0%}) were never computed.",
            "bold",
        )
        say("Times leave out loading the models, which stored replies do not need.", "dim")


def _load_models(backends: BackendRegistry, model: str) -> None:
    """Through a session that is thrown away, so that the demo's own starts cold."""
    with Session.open(":memory:", backends=backends, semantic=True, model=model) as scratch:
        for question in ("How do I start?", "How can I start?"):
            scratch.chat([{"role": "user", "content": question}], max_tokens=1)


def _run_phase(session: Session, model: str, name: str) -> dict[str, Any]:
    began = time.perf_counter()
    replies = session.run(support_agent.build(model), _PHASES[name][1])
    steps = [
        {**reply.step.to_dict(), "tier": reply.step.tier, "text": reply.text} for reply in replies
    ]
    return {"phase": name, "seconds": time.perf_counter() - began, "steps": steps}


def _in_new_process(model: str, store: str, quantize: str | None) -> list[dict[str, Any]]:
    arguments = ["demo", "--in-child", "--json", "--model", model, "--store", store]
    arguments += ["--quantize", quantize] if quantize else []
    # -P: a folder named continuum in the working directory must not hide the installed package.
    done = subprocess.run(
        [sys.executable, "-P", "-m", "continuum.cli", *arguments], capture_output=True
    )
    if done.returncode:
        raise BackendError(f"the second process failed: {done.stderr.decode(errors='replace')}")
    phases: list[dict[str, Any]] = orjson.loads(done.stdout)["phases"]
    return phases


def _show(phase: dict[str, Any], as_json: bool) -> None:
    rows = (
        (
            step["node_name"],
            Text(step["tier"], _STYLES[step["tier"]]),
            f"{step['tokens_saved']} of {step['total_tokens']}",
            f"{step['seconds'] * 1000:,.0f} ms",
            " ".join(step["text"].split())[:32] + "…",
        )
        for step in phase["steps"]
    )
    if not as_json:
        title = f"{_PHASES[phase['phase']][0]} ({phase['seconds']:.2f} s)"
        print_table(title, ("step", "tier", ">tokens saved", ">time", "reply"), rows)
