"""`continuum serve`."""

from __future__ import annotations

import os
import re
import signal
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from continuum.cli.console import (
    DEFAULT_STORE,
    MaskOption,
    MaxCostOption,
    PriceOption,
    PromptCacheOption,
    StoreOption,
    err,
    say,
)
from continuum.cli.local import ChatTemplateOption, KvOption, QuantizeOption, local_backends
from continuum.errors import InvalidRequest
from continuum.extras import require
from continuum.policy import CacheMode
from continuum.session import Session
from continuum.sizes import parse_size

_KEY = "CONTINUUM_UPSTREAM_KEY"


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="What to serve: backend:name, or ALIAS=backend:name."
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", help="The same as a MODEL argument.")
    ] = None,
    upstream: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]URL",
            help="A base URL to proxy, for one provider or for all others. Repeatable. openai, "
            "anthropic, gemini and ollama need no URL; azure, vertex and bedrock do.",
        ),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    host: Annotated[str, typer.Option(help="Any but loopback needs API keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free port.")] = 8000,
    keys: Annotated[
        Path | None,
        typer.Option(help="A file of API keys, one a line; CONTINUUM_API_KEYS adds more."),
    ] = None,
    memory: Annotated[str, typer.Option(help="The budget for cached state in memory.")] = "2GB",
    disk: Annotated[str, typer.Option(help="The budget for the store.")] = "20GB",
    ttl: Annotated[float | None, typer.Option(help="Seconds for which a reply keeps.")] = None,
    semantic: Annotated[bool, typer.Option(help="Also serve replies to rewordings.")] = False,
    replay_samples: Annotated[bool, typer.Option(help="The same as --sampled replay.")] = False,
    max_body: Annotated[str, typer.Option(help="A larger request gets 413.")] = "8MB",
    max_requests: Annotated[int, typer.Option(help="More at once get 429.")] = 256,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="An origin whose pages may call. Repeatable.")
    ] = None,
    sampled: Annotated[
        Literal["fresh", "replay", "same"] | None,
        typer.Option(
            help="fresh, the default: samples are not stored. replay: after a restart, the same "
            "samples come in order. same: identical requests share one reply."
        ),
    ] = None,
    cache: Annotated[
        CacheMode | None, typer.Option(help="With 'only', nothing reaches a provider.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(help="Leave this field or header out of the key. Repeatable."),
    ] = None,
    prices: PriceOption = None,
    max_cost: MaxCostOption = None,
    prompt_cache: PromptCacheOption = False,
    mask: MaskOption = None,
    chat_template: ChatTemplateOption = None,
    quantize: QuantizeOption = None,
    kv: KvOption = None,
    prefetch: Annotated[
        bool, typer.Option(help="Prefill a thinking model's next turn while idle.")
    ] = True,
    embedding_model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[ALIAS=]NAME",
            help="A sentence-transformers model or folder, for /v1/embeddings. Repeatable.",
        ),
    ] = None,
) -> None:
    """Serve models, or a caching proxy, behind the providers' APIs."""
    require(
        "the server", "server", "starlette", "uvicorn", "prometheus_client", kind=InvalidRequest
    )
    from continuum import server
    from continuum.server.signing import aws_secrets

    if replay_samples and sampled not in (None, "replay"):
        raise InvalidRequest(f"--replay-samples contradicts --sampled {sampled}")
    defaults: dict[str, Any] = {"cache": cache} if cache else {}
    settings = server.Settings(
        models=dict(map(_named, [*(models or ()), *(model or ())])),
        embedding_models=dict(map(_named, embedding_model or ())),
        **_upstreams(upstream or []),
        aws_secrets=aws_secrets(os.environ),
        cors_origins=[origin.rstrip("/").lower() for origin in cors_origin or ()],
        api_keys=_read_keys(keys),
        max_body_bytes=parse_size(max_body, "--max-body"),
        max_requests=max_requests,
        ttl=ttl,
        prefetch=prefetch,
    )
    with (
        server.listen(settings, host, port) as listener,
        Session.open(
            store,
            id="server",
            backends=local_backends(chat_template=chat_template, quantize=quantize, kv=kv),
            memory=memory,
            disk=disk,
            semantic=semantic,
            sampled=sampled or ("replay" if replay_samples else "fresh"),
            ignore=[name.strip() for names in ignore or () for name in names.split(",")],
            mask=mask,
            readonly=cache is CacheMode.ONLY and Path(store).is_file(),
            prices=prices,
            max_cost=max_cost,
            prompt_cache=prompt_cache,
            **defaults,
        ) as session,
    ):
        for name in settings.models.values():
            session.identify(name)  # so that a wrong name fails now, and no request downloads
        running = server.make_server(session, settings)
        # From before the address is announced, and uvicorn takes the signals only once it runs.
        former = {s: signal.signal(s, running.handle_exit) for s in (signal.SIGINT, signal.SIGTERM)}
        address = f"[{host}]" if ":" in host else host
        say(f"Serving on http://{address}:{listener.getsockname()[1]}/v1", console=err)
        running.run(sockets=[listener])
    for number, handler in former.items():
        signal.signal(number, handler)


def _upstreams(arguments: list[str]) -> dict[str, Any]:
    """The settings for them and their keys. No key goes to an upstream that it is not for."""
    from continuum.server.providers import PROVIDERS

    urls: dict[str, str] = {}
    for argument in arguments:
        found = re.fullmatch(r"([\w-]+)=(.*)", argument)
        name, url = found.groups() if found else ("", argument)
        if not name and argument in PROVIDERS:
            name, url = argument, PROVIDERS[argument].address or ""
            if not url:
                raise InvalidRequest(f"{name} has no single address: give --upstream {name}=URL")
        if name in urls:
            raise InvalidRequest(f"--upstream is given twice for {name or 'all providers'}")
        urls[name] = url
    default, key = urls.pop("", None), os.environ.get(_KEY)
    variables = {name: f"{_KEY}_{name.upper().replace('-', '_')}" for name in urls}
    keys = {name: own for name, variable in variables.items() if (own := os.environ.get(variable))}
    if key and default is None and urls.keys() - keys.keys():
        if len(urls) > 1:
            wanted = ", ".join(variables.values())
            raise InvalidRequest(f"{_KEY} does not say which upstream it is for; set {wanted}")
        keys = dict.fromkeys(urls, key)
    return {"upstream": default, "upstream_key": key, "upstreams": urls, "upstream_keys": keys}


def _named(argument: str) -> tuple[str, str]:
    alias, _, model = argument.partition("=")
    return (alias, model) if alias and model and ":" not in alias else (argument, argument)


def _read_keys(file: Path | None) -> list[str]:
    """Not from an argument, which other users of the machine can see."""
    keys = os.environ.get("CONTINUUM_API_KEYS", "").replace(",", " ").split()
    if file is None:
        return keys
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"cannot read the keys in {str(file)!r}: {error}") from None
    if not (listed := [line for line in lines if line and not line.startswith("#")]):
        raise InvalidRequest(f"{str(file)!r} has no keys")
    return keys + listed
