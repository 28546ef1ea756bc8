"""Looking at and into a store from outside."""

import sqlite3
from contextlib import closing
from pathlib import Path

from continuum.store.check import check
from continuum.store.store import Store


def problems(path, fix=False):
    with Store.open(path, readonly=not fix) as store:
        return check(store, fix=fix).problems


def sql(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement, values).fetchall()


def segments(path):
    return sorted(Path(f"{path}.tensors").glob("*.seg"), key=lambda file: -file.stat().st_size)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def size_on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
