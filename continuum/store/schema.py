"""The tables of the current format version, and the checksum that seals each row."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)
from xxhash import xxh3_64

APPLICATION_ID = 0x434E544D  # "CNTM", in the SQLite header
FORMAT_VERSION = "2"  # the newest Alembic revision
PAGE_BYTES = 1024
"""Of a new file; one made in format 1 has 2,048. Small pages leave the least room unused."""

metadata = MetaData()


class _EscapedText(TypeDecorator[str]):
    """PostgreSQL's text cannot hold a null character, which a prompt or a namespace can."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1", "\1b").replace("\0", "\1a")

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\1a", "\0").replace("\1b", "\1")


AnyText = Text().with_variant(_EscapedText(), "postgresql")


def _column(name: str, kind: Any, *, sealed: bool = True, **options: Any) -> Column[Any]:
    options.setdefault("nullable", False)
    return Column(name, kind, info={"sealed": sealed}, **options)


def _numbered_table(name: str, *columns: Column[Any], **options: Any) -> Table:
    """Its first column is a serial `id`."""
    serial = BigInteger().with_variant(Integer, "sqlite")
    number = _column("id", serial, sealed=False, primary_key=True)
    return Table(name, metadata, number, *columns, **options)


def _checksum() -> Column[Any]:
    return _column("checksum", LargeBinary, sealed=False)


def _standing() -> list[Column[Any]]:
    """What eviction goes by. It changes with use and decides no answer, so it is not sealed."""
    return [
        _column("worth", Double, sealed=False),
        _column("uses", Integer, sealed=False),
        _column("priority", Double, sealed=False, index=True),
    ]


replies = _numbered_table(
    "replies",
    _column("key", LargeBinary, unique=True),
    _column("namespace", AnyText, index=True),
    _column("model", AnyText),
    _column("step_id", AnyText),
    _column("created_at", Double),
    _column("expires_at", Double, nullable=True, index=True),
    _column("seconds", Double),
    _column("size_bytes", BigInteger),
    *_standing(),
    _checksum(),
    _column("reply", LargeBinary),
    _column("request", LargeBinary),
    _column("prompt_ids", LargeBinary),
)

questions = _numbered_table(
    "questions",
    _column("key", LargeBinary, unique=True),
    _column("scope", LargeBinary, index=True),
    _column("namespace", AnyText),
    _column("model", AnyText),
    _column("step_id", AnyText),
    _column("created_at", Double),
    _column("expires_at", Double, nullable=True, index=True),
    _column("seconds", Double),
    _column("size_bytes", BigInteger),
    _checksum(),
    _column("text", AnyText),
    _column("vector", LargeBinary),
    _column("reply", LargeBinary),
    _column("evidence", LargeBinary),
    sqlite_autoincrement=True,  # readers ask for what is newer than the last id that they saw
)

memories = _numbered_table(
    "memories",
    _column("key", LargeBinary, unique=True),
    _column("namespace", AnyText, index=True),
    _column("model", AnyText),
    _column("step_id", AnyText),
    _column("created_at", Double),
    _column("expires_at", Double, nullable=True, index=True),
    _column("size_bytes", BigInteger),
    _column("reply_digest", LargeBinary, index=True),
    _checksum(),
    _column("embedder", AnyText),
    _column("vector", LargeBinary),
    _column("prompt", AnyText),
    _column("reply", AnyText),
)

edges = _numbered_table(
    "edges",
    _column("key", LargeBinary, index=True),
    _column("parent", LargeBinary, index=True),
    _column("namespace", AnyText),
    _column("model", AnyText),
    _column("size_bytes", BigInteger),
    _checksum(),
)

segments = Table(
    "segments",
    metadata,
    _column("name", AnyText, primary_key=True),
    _column("parent", AnyText, nullable=True, index=True),
    _column("namespace", AnyText),
    _column("model", AnyText),
    _column("size_bytes", BigInteger),
    *_standing(),
    _checksum(),
    _column("spec", LargeBinary),
)

states = Table(
    "states",
    metadata,
    _column("key", LargeBinary, primary_key=True),
    _column("is_checkpoint", Integer, primary_key=True, autoincrement=False),
    _column("parent_key", LargeBinary),
    _column("tokens", LargeBinary),
    _column("segment", AnyText, index=True),
    _column("offset_bytes", BigInteger),
    _column("layer_bytes", BigInteger),
    _column("layer_checksums", LargeBinary),
    _checksum(),
    Index("ix_states_siblings", "parent_key", "is_checkpoint", "tokens"),
)

journal = _numbered_table(
    "journal",
    _column("key", LargeBinary, unique=True),
    _column("namespace", AnyText),
    _column("model", AnyText),
    _column("step_id", AnyText),
    _column("size_bytes", BigInteger),
    _checksum(),
    _column("value", LargeBinary),
)

# A row is one step with its request, or a batch of memo hits, which have no step_id, key or text.
# Its id rises by its number of steps.
steps = _numbered_table(
    "steps",
    _column("step_id", AnyText, index=True),
    _column("key", LargeBinary),
    _column("namespace", AnyText),
    _column("model", AnyText),
    _column("started_at", Double),
    _column("num_steps", Integer),
    _column("size_bytes", BigInteger),
    _checksum(),
    _column("records", LargeBinary),
    _column("request", LargeBinary),
)

runs = _numbered_table(
    "runs",
    _column("namespace", AnyText),
    _column("started_at", Double),
    _column("size_bytes", BigInteger),
    _checksum(),
    _column("record", LargeBinary),
)

evictions = _numbered_table(
    "evictions",
    _column("happened_at", Double),
    _column("tier", AnyText),
    _column("count", BigInteger),
    _checksum(),
)

tombstones = _numbered_table(
    "departures",
    _column("key", LargeBinary, index=True),
    _column("reason", AnyText),
    _checksum(),
)

facts = _numbered_table(
    "facts",
    _column("key", AnyText, unique=True),
    _column("value", AnyText),
    _checksum(),
)

invalidations = _numbered_table(
    "notices",
    _column("kind", AnyText),
    _column("subject", AnyText),
    _checksum(),
)

pieces = _numbered_table(
    "pieces",
    _column("key", LargeBinary, unique=True),
    _column("namespace", AnyText),
    _column("is_group", Integer),
    _column("holders", BigInteger, sealed=False),
    _column("size_bytes", BigInteger),
    _checksum(),
    _column("data", LargeBinary),
    info={"since": "2"},
)

SHARED_COLUMNS = {replies: ("request", "prompt_ids"), steps: ("request",)}
"""These hold either their value or a reference to its pieces."""

forgettings = _numbered_table(
    "forgettings",
    _column("invalidation", BigInteger, index=True),
    _column("subject", LargeBinary),
    _checksum(),
    info={"since": "2"},
)


def tables_of(version: str) -> list[Table]:
    """An older store that is only read keeps its format. Of a newer one nothing is known."""
    if not version.isdecimal() or int(version) > int(FORMAT_VERSION):
        return []
    return [t for t in metadata.sorted_tables if int(t.info.get("since", 1)) <= int(version)]


# Only in PostgreSQL: what SQLite's header and size, and the file's own place, would tell.
server_metadata = MetaData()

header = Table(
    "continuum_store",
    server_metadata,
    Column("id", Text, primary_key=True),
    Column("blobs", Text),
    Column("swept_at", DateTime(timezone=True), nullable=False),
)

# Triggers keep the sum of these rows at the size of all others; see the first migration.
sizes = Table(
    "sizes",
    server_metadata,
    Column("id", BigInteger, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
)


@cache
def _sealed_columns(table: Table) -> tuple[str, ...]:
    return tuple(column.name for column in table.columns if column.info["sealed"])


def row_checksum(table: Table, row: Mapping[Any, Any]) -> bytes:
    state = xxh3_64(table.name.encode())
    for name in _sealed_columns(table):
        value = row[name]
        data = value if isinstance(value, bytes) else ascii(value).encode()
        state.update(b"%d:%b" % (len(data), data))
    return state.digest()


def sealed(table: Table, **row: Any) -> dict[str, Any]:
    return {**row, "checksum": row_checksum(table, row)}


def is_intact(table: Table, row: Mapping[Any, Any]) -> bool:
    return bool(row["checksum"] == row_checksum(table, row))
