"""What a store's path or URL names. Nothing here repeats a URL, which may hold a password."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from continuum.errors import StoreError
from continuum.extras import require

Location = str | os.PathLike[str]
DEFAULT_SCHEMA = "continuum"

_URL = re.compile(r"([a-z][a-z0-9+]*)://(.*)", re.DOTALL)
_MANGLED_URL = re.compile(r"postgres(ql)?(\+\w+)?:|(.*\s)?password\s*=")
_SERVER_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
_BUCKET = re.compile(r"s3://([\w.-]+)((?:/[^/?#\s]+)*)/?")


@dataclass(frozen=True)
class Server:
    """A store in PostgreSQL."""

    name: str
    """Safe to show."""
    options: dict[str, str] = field(repr=False)
    """For libpq."""
    schema: str
    blobs: str | None
    timeout_seconds: float | None


def locate(store: Location, blobs: Location | None = None) -> Path | Server | None:
    """None is a store in memory."""
    name = os.fspath(store) if isinstance(store, str | os.PathLike) else None
    if not isinstance(name, str):
        raise StoreError(f"a store is a path or a database URL, not {type(store).__name__}")
    if not name or "\0" in name:
        raise StoreError("a store's path or URL can be neither empty nor hold a null character")
    if url := _URL.fullmatch(name):
        if url[1] in _SERVER_SCHEMES:
            return _server(url[2], blobs)
        if url[1].partition("+")[0] != "sqlite":
            raise StoreError(
                f"a store's URL starts with sqlite:// or postgresql://, not {url[1]}://"
            )
        try:
            name = make_url(name).database or ":memory:"
        except (ArgumentError, ValueError):
            raise StoreError("the store's URL cannot be parsed") from None
    elif "://" in name or _MANGLED_URL.match(name):  # it must not become the name of a file
        raise StoreError("give a database as a string like postgresql://user@host/database")
    if blobs is not None:
        raise StoreError("blobs is for PostgreSQL; a SQLite store keeps its tensors beside it")
    return None if name == ":memory:" else Path(name).expanduser().resolve()


def _server(rest: str, blobs: Location | None) -> Server:
    require("a store in PostgreSQL", "postgres", "psycopg", kind=StoreError)
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    # Else a part of the password would be read as the host or database, and shown in errors.
    if not re.fullmatch(r"([^@/?]*@)?[^@]*", rest):
        raise StoreError("in the store's URL, write a password's @, / and ? as %40, %2F and %3F")
    start, _, query = rest.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    own = {key: unquote(value) for key, _, value in pairs if key in ("schema", "blobs", "timeout")}
    theirs = "&".join("".join(pair) for pair in pairs if pair[0] not in own)
    try:
        parsed = conninfo_to_dict(f"postgresql://{start}?{theirs}")
    except (ProgrammingError, UnicodeError):
        parsed = None  # raised outside the handler, so that libpq's words are not kept as context
    if parsed is None or not re.fullmatch(r"[\d,]*", str(parsed.get("port", ""))):
        raise StoreError(
            "the store's URL cannot be parsed; its parameters are blobs, schema, timeout and "
            "libpq's, and a password's % is written %25"
        )
    options = {key: str(value) for key, value in parsed.items()}

    schema = own.get("schema", DEFAULT_SCHEMA)
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
        raise StoreError("the store's schema must be up to 63 small letters, digits and _")
    user, host, port, database = (options.get(k, "") for k in ("user", "host", "port", "dbname"))
    name = f"postgresql://{user and user + '@'}{host}{port and ':' + port}/{database}"
    name += f"?schema={schema}" * (schema != DEFAULT_SCHEMA)
    blobs = own.get("blobs") if blobs is None else blobs
    place = None if blobs is None else _blob_place(blobs)
    return Server(name, options, schema, place, _seconds(own.get("timeout")))


def _seconds(text: str | None) -> float | None:
    try:
        seconds = None if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if seconds is not None and not 0.1 <= seconds <= 3600:
        raise StoreError("the store's timeout must be from 0.1 to 3600 seconds")
    return seconds


def _blob_place(blobs: Location) -> str:
    """As it is kept in the store: s3://bucket/prefix, or an absolute path."""
    place = os.fspath(blobs) if isinstance(blobs, str | os.PathLike) else None
    if isinstance(place, str) and place and "\0" not in place:
        if _BUCKET.fullmatch(place):
            return place.rstrip("/")
        if ":/" not in place:
            return str(Path(place).expanduser().absolute())
    raise StoreError(
        "blobs must be a folder or s3://bucket/prefix; a bucket's keys and endpoint come from "
        "the AWS_* variables or files"
    )
