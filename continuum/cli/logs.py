"""Commands on a log of requests."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import orjson
import typer

from continuum import ContinuumError, InvalidRequest, Session, Tier
from continuum.cli.console import (
    DEFAULT_STORE,
    JsonFlag,
    MaxCostOption,
    PriceOption,
    StoreOption,
    err,
    print_json,
    print_table,
    progress,
    say,
)
from continuum.cli.local import ChatTemplateOption, KvOption, QuantizeOption, local_backends
from continuum.prices import LOCAL_PREFIXES, Prices
from continuum.sizes import format_size, parse_size

if TYPE_CHECKING:
    from continuum.reporting.analysis import Analysis
    from continuum.reporting.breakers import Breaker

Log = Annotated[
    str,
    typer.Argument(
        metavar="LOG",
        help="Requests, a batch, cassette, trace, transcript or store; - for standard input.",
    ),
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
    prices: PriceOption = None,
    max_cost: MaxCostOption = None,
    chat_template: ChatTemplateOption = None,
    quantize: QuantizeOption = None,
    kv: KvOption = None,
) -> None:
    """Run a log of requests and write the replies. One that fails does not stop the others."""
    from continuum.reporting.logs import Reading, read_requests

    requests = read_requests(log, reading := Reading())
    for note in reading.sentences():
        say(note, "yellow", console=err)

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
            Session.open(
                store,
                backends=local_backends(chat_template=chat_template, quantize=quantize, kv=kv),
                namespace=namespace,
                memory=memory,
                disk=disk,
                prices=prices,
                max_cost=max_cost,
            )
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
                **asdict(metrics.money),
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
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", help="Instead of each request's own. Counts are exact with hf:NAME."
        ),
    ] = None,
    memory: Annotated[
        list[str] | None, typer.Option(help="A budget to try, for an hf: model; may be repeated.")
    ] = None,
    as_json: JsonFlag = False,
    prices: Annotated[
        list[str] | None,
        typer.Option(
            "--price",
            help="For a million tokens: MODEL=INPUT,OUTPUT,CACHED,WRITE; may be repeated. "
            "MODEL and the last two may be left out.",
        ),
    ] = None,
) -> None:
    """Show what a log could reuse, what breaks its prefixes, and what that costs."""
    from continuum.reporting import analysis
    from continuum.reporting.logs import Reading, read_log

    budgets, reading = [parse_size(size, "--memory") for size in memory or ()], Reading()
    if budgets and not (model or "").startswith(LOCAL_PREFIXES):
        raise InvalidRequest("--memory needs the size of a model's state; give --model hf:NAME")
    with progress() as bar:
        task = bar.add_task("Analysing", total=None)
        found = analysis.analyze(
            read_log(log, reading),
            model,
            budgets or analysis.DEFAULT_BUDGETS,
            lambda: bar.advance(task),
            Prices(prices),
        )
    found.notes = reading.sentences() + found.notes
    if as_json:
        print_json(found)
    else:
        _print_analysis(found, list(reading.formats))


def _dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"{'-' * (amount < 0)}${abs(amount):,.{2 if abs(amount) >= 1 or not amount else 4}f}"


def _print_breakers(breakers: list[Breaker]) -> None:
    for rank, breaker in enumerate(breakers, start=1):
        saving = f"{breaker.tokens_saved_if_mended:,} tokens in {breaker.requests:,} requests"
        if breaker.cost_saved_if_mended == 0:
            saving += ", but no money under this provider's rules"
        elif breaker.cost_saved_if_mended is not None:
            saving += f", and {_dollars(breaker.cost_saved_if_mended)}"
        say(f"{rank}. {breaker.kind}: {breaker.description}; mending it saves {saving}")
        say(f"   {breaker.example}", "dim")
        say(f"   To mend it, {breaker.advice}.")


def _print_analysis(found: Analysis, formats: list[str]) -> None:
    tokens = f"{'about ' * found.estimated}{found.total_tokens:,} prompt tokens"
    say(f"{found.requests:,} requests, {tokens}", "bold")
    say(f"  read as             {', '.join(formats)}")
    say(f"  exact repeats       {found.exact_repeats:,}")
    say(f"  ideal prefix reuse  {found.ideal_prefix_reuse:.1%}")
    if found.input_cost is not None:
        cached, uncached = _dollars(found.input_cost), _dollars(found.uncached_input_cost)
        say(f"  cost of the input   {cached} with the provider's cache, {uncached} without")
    if found.expiry_cost:
        say(f"  lost to expiry      {_dollars(found.expiry_cost)}")
    say("")
    if len(found.by_model) > 1:
        by_model = (
            (
                *(name or "(none)", f"{t.requests:,}", f"{t.total_tokens:,}"),
                *(f"{t.ideal_prefix_tokens / t.total_tokens:.1%}", _dollars(t.input_cost)),
            )
            for name, t in found.by_model.items()
        )
        print_table("By model", ("model", ">requests", ">tokens", ">reuse", ">cost"), by_model)
    if found.by_memory:
        rows = (
            (format_size(r["bytes"]), f"{r['tokens_saved']:,}", f"{r['reuse']:.1%}")
            for r in found.by_memory
        )
        print_table("By memory budget, with no disk", (">memory", ">tokens saved", ">reuse"), rows)
    say("Prefix breakers" if found.breakers else "No prefix breakers were found.", "bold")
    _print_breakers(found.breakers)
    if found.remedies:
        say("\nRemedies, each by itself", "bold")
        _print_breakers(found.remedies)
    estimates = ["Token counts are estimates, made with no tokenizer"] * found.estimated
    if notes := estimates + found.notes:
        say("\n" + "\n".join(f"{note}." for note in notes), "dim")
