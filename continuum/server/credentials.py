"""Who is calling: the key, in whichever way the client's SDK sends it."""

from __future__ import annotations

import ipaddress
import re
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request

from continuum.keys import digest
from continuum.server.settings import Settings
from continuum.wire.api import Refusal

KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key")
KEY_FIELDS = ("key", "access_token", "api-key")
"""Of a query."""
ACCOUNT_HEADERS = ("authorization", "openai-organization", "openai-project")
_SIGNED = re.compile(r"AWS4-\S+ Credential=(.+?)/\d{8}/")


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def signer(headers: Headers) -> str | None:
    """The id of the access key, if the request has AWS's signature."""
    found = _SIGNED.match(headers.get("authorization", ""))
    return found[1] if found else None


def tenant_of(request: Request, settings: Settings) -> str:
    """The caller's namespace, from which the key cannot be read back."""
    headers = request.headers
    given = [signer(headers) or headers.get("authorization", "")]
    keys = [headers.get(name) for name in KEY_HEADERS]
    keys += [request.query_params.get(name) for name in KEY_FIELDS if request.scope["query_string"]]
    if not settings.api_keys:
        _refuse_other_sites(headers, settings)
        given += [*(headers.get(name, "") for name in ACCOUNT_HEADERS[1:]), *filter(None, keys)]
        return f"caller-{digest(*given).hex()[:32]}" if any(given) and settings.has_tenants else ""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for key in filter(None, [bearer if scheme.lower() == "bearer" else signer(headers), *keys]):
        if (own := digest("API key", key.strip())) in settings.key_digests:
            return f"key-{own.hex()[:32]}" if settings.has_tenants else ""
    message = "give one of this server's API keys as the SDK's, or as 'Authorization: Bearer KEY'"
    raise Refusal(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def _refuse_other_sites(headers: Headers, settings: Settings) -> None:
    """A web page can reach a loopback port through its reader's browser."""
    urls = [f"//{headers.get('host', 'localhost')}"]
    # A page's GET of an image has no Origin.
    unnamed = "" if headers.get("sec-fetch-site") == "cross-site" else "//localhost"
    if (origin := headers.get("origin", unnamed)) not in settings.cors_origins:
        urls.append(origin)
    for url in urls:
        with suppress(ValueError):
            if is_loopback(urlsplit(url).hostname):
                continue
        raise Refusal(
            403,
            "a server with no API keys answers only to a loopback Host and Origin, and to the "
            "origins named with --cors-origin",
        )
