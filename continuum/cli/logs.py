"""Commands on a log of requests."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Annotated, Any

import orjson
import typer

from continuum import ContinuumError, InvalidRequest, Session, Tier
from continuum.cli.console import (
    DEFAULT_STORE,
    JsonFlag,
    StoreOption,
    err,
    print_json,
    print_table,
    progress,
    say,
)
from continuum.extras import require
from continuum.reporting.logs import read_requests
from continuum.sizes import format_size, parse_size

Log = Annotated[
    str, typer.Argument(metavar="LOG", help="Chat-completions requests; - for standard input.")
]
Model = Annotated[str, typer.Option("--model", "-m", help="backend:name, used for every request.")]

_STEP_FIELDS = (
    *("served_by", "tier", "total_tokens", "tokens_saved", "tokens_sent"),
    *("prefix_hit_len", "output_tokens", "compute_steps"),
)


def run(
    log: Log,
    model: Model,
    store: StoreOption = DEFAULT_STORE,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Instead of each request's own.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the replies as JSON Lines.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests in flight.")] = 1,
    namespace: str = "",
    memory: str = "2GB",
    disk: str = "20GB",
    as_json: JsonFlag = False,
) -> None:
    """Run a log of requests and write the replies. One that fails does not stop the others."""
    requests = read_requests(log)

    def answer(number: int) -> dict[str, Any]:
        messages, options = requests[number - 1]
        limit = {"max_tokens": max_tokens, "max_completion_tokens": None} if max_tokens else {}
        try:
            reply = session.chat(messages, **{**options, **limit, "model": model})
        except ContinuumError as error:
            return {"request": number, "error": str(error)}
        said = {
            name: getattr(reply, name)
            for name in ("text", "reasoning", "tool_calls", "finish_reason")
        }
        return {
            "request": number,
            **said,
            **{name: getattr(reply.step, name) for name in _STEP_FIELDS},
        }

    results = []
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(concurrency)
        stack.callback(pool.shutdown, cancel_futures=True)
        session = stack.enter_context(
            Session.open(store, namespace=namespace, memory=memory, disk=disk)
        )
        session.identify(model)  # an unknown model is one error, not one for each request
        file = stack.enter_context(_create(output, log)) if output else None
        bar = stack.enter_context(progress())
        answers = pool.map(answer, range(1, len(requests) + 1))
        for result in bar.track(answers, len(requests), description="Running"):
            results.append(result)
            if "error" in result:
                say(f"request {result['request']}: {result['error']}", "red", console=err)
            if file:
                file.write(orjson.dumps(result) + b"\n")
    _print_run(results, session, as_json, prints_replies=not output)
    if any("error" in result for result in results):
        raise typer.Exit(1)


def _create(path: Path, log: str) -> IO[bytes]:
    try:
        if path.exists() and log != "-" and path.samefile(log):
            raise InvalidRequest(f"--output would overwrite the log {log}")
        return path.open("wb", buffering=0)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be written: {error.strerror}") from error


def _print_run(
    results: list[dict[str, Any]], session: Session, as_json: bool, prints_replies: bool
) -> None:
    metrics = session.metrics()
    if as_json:  # no times or ids, so that equal runs print the same
        print_json(
            {
                "requests": len(results),
                "failed": sum("error" in result for result in results),
                "total_tokens": metrics.total_tokens_saved + metrics.total_tokens_processed,
                "tokens_saved": metrics.total_tokens_saved,
                "tokens_processed": metrics.total_tokens_processed,
                "token_reduction_ratio": metrics.token_reduction_ratio(),
                "compute_steps": sum(result.get("compute_steps", 0) for result in results),
                "hit_rate": metrics.hit_rate(),
                "hit_rate_by_tier": {tier: metrics.hit_rate(tier) for tier in Tier},
                "replies": results,
            }
        )
        return
    for result in results:
        if prints_replies and "error" not in result:
            saved = f"{result['tokens_saved']:,} of {result['total_tokens']:,} prompt tokens saved"
            say(f"request {result['request']}: {result['tier']}, {saved}", "dim")
            calls = [
                f"{c['function']['name']}({c['function']['arguments']})"
                for c in result["tool_calls"]
            ]
            say("\n".join(filter(None, [result["text"], *calls])) + "\n")
    say(metrics.summary()._replace(title="In all").text())


def analyze(
    log: Log,
    model: Model,
    memory: Annotated[
        list[str] | None, typer.Option(help="A budget to try; may be repeated.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a log could reuse and what breaks its prefixes. Only the tokenizer is needed."""
    requests, budgets = read_requests(log), [parse_size(size, "--memory") for size in memory or ()]
    require("analyze", "local", "transformers", "torch")
    from continuum.reporting import analysis

    with progress() as bar:
        task = bar.add_task("Tokenising", total=len(requests))
        found = analysis.analyze(
            requests, model, budgets or analysis.DEFAULT_BUDGETS, lambda: bar.advance(task)
        )
    if as_json:
        print_json(found)
        return
    say(f"{found.requests:,} requests, {found.total_tokens:,} prompt tokens", "bold")
    say(f"  exact repeats       {found.exact_repeats:,}")
    say(f"  ideal prefix reuse  {found.ideal_prefix_reuse:.1%}\n")
    if found.by_memory:
        rows = (
            (format_size(r["bytes"]), f"{r['tokens_saved']:,}", f"{r['reuse']:.1%}")
            for r in found.by_memory
        )
        print_table("By memory budget, with no disk", (">memory", ">tokens saved", ">reuse"), rows)
    say("Prefix breakers" if found.breakers else "No prefix breakers were found.", "bold")
    for rank, breaker in enumerate(found.breakers, start=1):
        saving = f"{breaker.tokens_saved_if_mended:,} tokens in {breaker.requests:,} requests"
        say(f"{rank}. {breaker.kind}: {breaker.description}; mending it saves {saving}")
        say(f"   {breaker.example}", "dim")
        say(f"   To mend it, {breaker.advice}.")
