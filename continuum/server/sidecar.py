"""A proxy inside this process, for a command of the same user that is pointed at it."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from continuum.errors import InvalidRequest
from continuum.server.providers import PREFIX, PROVIDERS
from continuum.server.running import listen, make_server
from continuum.server.settings import Settings, check_base_url
from continuum.server.signing import aws_secrets
from continuum.session import Session

VARIABLES = {
    "OPENAI_BASE_URL": "openai",
    "OPENAI_API_BASE": "openai-base",
    "ANTHROPIC_BASE_URL": "anthropic",
    "GOOGLE_GEMINI_BASE_URL": "gemini",
    "OLLAMA_HOST": "ollama",
    "AZURE_OPENAI_ENDPOINT": "azure",
    "GOOGLE_VERTEX_BASE_URL": "vertex",
    "ANTHROPIC_VERTEX_BASE_URL": "vertex-anthropic",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "bedrock",
    "ANTHROPIC_BEDROCK_BASE_URL": "bedrock-anthropic",
}
"""The SDKs' base-URL variables, and the name of the upstream for each."""
_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


@contextmanager
def sidecar(session: Session, environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Serves on a free loopback port, and yields the variables to add to the environment.

    Each variable's former value is its upstream. Clients' keys are passed on, and separate no
    entries. The session stays the caller's to close.
    """
    former = _base_urls(environment)
    settings = Settings(
        upstreams={VARIABLES[variable]: url for variable, url in former.items()},
        aws_secrets=aws_secrets(environment),
        has_tenants=False,
        max_body_bytes=2 * 10**9,
        max_requests=10_000,
    )
    with listen(settings, port=0) as listener:  # from now on, connections wait for the server
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = make_server(session, settings)
        thread = threading.Thread(
            target=server.run, args=([listener],), name="continuum-proxy", daemon=True
        )
        thread.start()
        try:
            urls = {variable: root + PREFIX + VARIABLES[variable] for variable in former}
            yield urls | _no_proxy(environment)
        finally:
            server.should_exit = True
            thread.join()


def _base_urls(environment: Mapping[str, str]) -> dict[str, str]:
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    urls = {
        variable: url
        for variable, name in VARIABLES.items()
        if (url := given.get(variable) or (name in PROVIDERS and PROVIDERS[name].address))
    }
    urls["OLLAMA_HOST"] = _ollama_url(urls["OLLAMA_HOST"])
    if "OPENAI_BASE_URL" not in given:
        if "OPENAI_API_BASE" in given:  # clients that read both must end up where they did
            urls["OPENAI_BASE_URL"] = given["OPENAI_API_BASE"]
        elif "AZURE_OPENAI_ENDPOINT" in given and "OPENAI_API_KEY" not in given:
            del urls["OPENAI_BASE_URL"]  # Node's client for Azure would prefer it
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    can_sign = aws_secrets(given) and "AWS_PROFILE" not in given
    if not can_sign and "AWS_BEARER_TOKEN_BEDROCK" not in given:
        urls = {v: url for v, url in urls.items() if "BEDROCK" not in v}
    elif region:  # AWS's own variable gets no default: its client for Node speaks only HTTP/2
        address = f"https://bedrock-runtime.{region}.amazonaws.com"
        urls.setdefault("ANTHROPIC_BEDROCK_BASE_URL", address)
    for variable, url in urls.items():
        check_base_url(url, variable)
    return urls


def _ollama_url(host: str) -> str:
    """Its clients take a bare host or port."""
    if "://" in host:
        return host
    try:
        parts = urlsplit(f"http://{host}")
        name, port = parts.hostname or "127.0.0.1", parts.port or 11434
    except ValueError as error:
        raise InvalidRequest(f"OLLAMA_HOST is no address: {error}") from None
    return f"http://{f'[{name}]' if ':' in name else name}:{port}{parts.path}"


def _no_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """Another proxy could not reach this machine's loopback."""
    if not any(map(environment.get, _PROXY_VARIABLES)):
        return {}
    listed = environment.get("no_proxy") or environment.get("NO_PROXY")
    hosts = "*" if listed == "*" else ",".join(filter(None, (listed, "127.0.0.1")))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
