"""Stores of every kind, and looking at and into them from outside.

A store is a `Path` for SQLite, and a URL for PostgreSQL.
"""

import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import pytest

from continuum.store.check import check_at
from tests.support.services import BUCKET, minio, postgres


@pytest.fixture
def new_store(tmp_path, monkeypatch):
    """new_store(kind) is where a store can be made: "sqlite", or PostgreSQL with a "bucket", a
    "folder" or "no blobs". The time-out is long, so that a busy machine is not an outage.
    """

    def new(kind, port=None, **parameters):
        name = f"s{uuid.uuid4().hex[:12]}"
        if kind == "sqlite":
            (tmp_path / name).mkdir()
            return tmp_path / name / "a.db"
        parameters = {"schema": name, "timeout": 60, **parameters}
        if kind == "bucket":
            minio().configure(monkeypatch)
            parameters["blobs"] = f"s3://{BUCKET}/{name}"
        elif kind == "folder":
            parameters["blobs"] = tmp_path / name
        return f"{postgres().url(port)}?{urlencode(parameters, safe=':/')}"

    return new


@pytest.fixture(params=["sqlite", "bucket"], ids=["sqlite", "postgresql"])
def kind(request):
    return request.param


@pytest.fixture
def db(new_store, kind):
    return new_store(kind)


def parameter(url, name):
    return dict(parse_qsl(url.partition("?")[2])).get(name)


def changed(url, port=None, **parameters):
    """The same store at another port, or with other parameters; None takes one away."""
    own = dict(parse_qsl(url.partition("?")[2])) | parameters
    given = {name: value for name, value in own.items() if value is not None}
    return f"{postgres().url(port)}?{urlencode(given, safe=':/')}"


def problems(db, fix=False):
    return check_at(db, fix=fix).problems


def sql(db, statement):
    is_file = isinstance(db, Path)
    with closing(
        sqlite3.connect(db, isolation_level=None)
        if is_file
        else postgres().connect(parameter(db, "schema"))
    ) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


@dataclass(frozen=True)
class BucketFile:
    """An object, with as much of `Path` as the tests use."""

    key: str

    def read_bytes(self):
        return minio().client.get_object(Bucket=BUCKET, Key=self.key)["Body"].read()

    def write_bytes(self, data):
        minio().client.put_object(Bucket=BUCKET, Key=self.key, Body=bytes(data))

    def unlink(self):
        minio().client.delete_object(Bucket=BUCKET, Key=self.key)

    def with_name(self, name):
        return BucketFile(f"{self.key.rpartition('/')[0]}/{name}")


def _files(db):
    """With their sizes."""
    place = db.parent if isinstance(db, Path) else parameter(db, "blobs")
    if not str(place).startswith("s3://"):
        found = Path(place).rglob("*") if place else ()
        return {path: path.stat().st_size for path in found if path.is_file()}
    listing = minio().client.get_paginator("list_objects_v2")
    pages = listing.paginate(Bucket=BUCKET, Prefix=f"{place.rpartition('/')[2]}/")
    return {BucketFile(o["Key"]): o["Size"] for page in pages for o in page.get("Contents", ())}


def segments(db):
    """The largest first."""
    files = _files(db)
    return sorted((f for f in files if ".seg" in str(f)), key=files.get, reverse=True)


def _tables(db):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    return [] if isinstance(db, Path) else [name for (name,) in sql(db, query)]


def contents(db):
    """Every byte of every file, and in PostgreSQL every row, with where it lies."""
    rows = {name: sql(db, f"SELECT ctid::text, * FROM {name} ORDER BY 1") for name in _tables(db)}
    return rows | {file: file.read_bytes() for file in _files(db)}


def size_on_disk(db):
    """In PostgreSQL, live rows as the server measures them."""
    sums = [f"(SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM {name} t)" for name in _tables(db)]
    return sum(_files(db).values()) + (sql(db, f"SELECT {' + '.join(sums)}")[0][0] if sums else 0)


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
