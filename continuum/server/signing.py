"""AWS's signature covers the address, so one that was made for this server is made anew."""

from __future__ import annotations

import hmac
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import httpx2
from starlette.requests import Request

_SIGNATURE = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key>.+?)/\d{8}/(?P<region>[\w-]+)/(?P<service>[\w-]+)/\w+,"
    r" ?SignedHeaders=(?P<headers>[^,]+), ?Signature=(?P<signature>[0-9a-f]+)"
)


def aws_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """By the access key's id. Without botocore, none can be used."""
    key, secret = map(environment.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    return {key: secret} if key and secret and find_spec("botocore") else {}


def sign_anew(sent: httpx2.Request, asked: Request, secrets: Mapping[str, str]) -> None:
    """Only for a client whose own signature shows that it has the same secret."""
    found = _SIGNATURE.fullmatch(asked.headers.get("authorization", ""))
    if not found or found["key"] not in secrets or "x-amz-date" not in asked.headers:
        return
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    credentials = Credentials(found["key"], secrets[found["key"]])
    auth = SigV4Auth(credentials, found["service"], found["region"])

    def signature(host: str, target: bytes) -> Any:
        headers = {name: asked.headers.get(name, "") for name in found["headers"].split(";")}
        url = f"http://{host}{target.decode('latin-1')}"
        request = AWSRequest(asked.method, url, headers | {"host": host}, sent.content)
        request.context["timestamp"] = asked.headers["x-amz-date"]
        text = auth.string_to_sign(request, auth.canonical_request(request))
        return auth.signature(text, request)

    target = b"?".join(filter(None, (asked.scope["raw_path"], asked.scope["query_string"])))
    if hmac.compare_digest(signature(asked.headers.get("host", ""), target), found["signature"]):
        sent.headers["host"] = host = sent.url.netloc.decode()
        unsigned = found[0].removesuffix(found["signature"])
        sent.headers["authorization"] = unsigned + signature(host, sent.url.raw_path)
