"""What of a URL and its headers can change a reply. Credentials cannot, and are never kept."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import parse_qsl, urlsplit

from continuum.calls import Reply
from continuum.keys import digest
from continuum.protocols import Finished, Probe

_CREDENTIAL = r"auth|(^|[-_])(api)?key$|(^|[-_])token$|secret|cookie|signature|^sig$|^code$"
_TRACING = r"trace|baggage|request-id|correlation|^x-b3-|^b3$|^x-datadog-|^x-amz-|^x-stainless-"
_CARRIAGE = (
    r"^(host|accept.*|content-(length|type|encoding)|connection|user-agent|cache-control"
    r"|transfer-encoding|openai-(organization|project)|anthropic-workspace-id)$"
)
_IRRELEVANT = re.compile(f"{_CREDENTIAL}|{_TRACING}|{_CARRIAGE}", re.IGNORECASE)


def matters(name: str) -> bool:
    return not _IRRELEVANT.search(name)


def is_credential(name: str) -> bool:
    return bool(re.search(_CREDENTIAL, name, re.IGNORECASE))


def keyed_fields(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Headers that may matter, each as a digest: an unknown one could still be a secret."""
    return {name.lower(): digest(value).hex()[:32] for name, value in fields if matters(name)}


@lru_cache(maxsize=256)
def endpoint_identity(base_url: str, model: str) -> str:
    url = urlsplit(base_url)
    place = f"{url.scheme}://{url.netloc.rpartition('@')[2].lower()}{url.path.rstrip('/')}"
    query = sorted((name, value) for name, value in parse_qsl(url.query) if matters(name))
    return digest("endpoint", place, ascii(query), model).hex()


def finished(reply: Reply) -> Finished:
    """A remote model's prefix hit is what its provider says that it had cached."""
    total = reply.usage["prompt_tokens"]
    cached = max(0, min(reply.usage["prompt_tokens_details"]["cached_tokens"], total))
    return Finished(reply, Probe(total, cached, cached, diagnosis=_diagnosis(reply)), cached)


def _diagnosis(reply: Reply) -> str:
    """Anthropic and OpenAI give one to a request that names an earlier one to compare with."""
    match reply.raw:
        case {"diagnostics": {"cache_miss_reason": {"type": str(reason), **more}}}:
            count = more.get("cache_missed_input_tokens")
        case {"prompt_cache_diagnostics": {"type": str(kind), **more}} if kind != "cache_hit":
            reason, count = str(more.get("reason") or kind), more.get("cache_missed_tokens")
        case _:
            return ""
    lost = f", which cost about {count} cached tokens" if isinstance(count, int) else ""
    return f"the provider says {reason[:80]!r}{lost}"
