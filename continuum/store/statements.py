"""Queries on the way of every call: compiled once for each database, and run by its driver.

SQLAlchemy takes ten times as long over a lookup by key as SQLite does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Dialect, Select
from sqlalchemy.sql.compiler import SQLCompiler


class Statement:
    """Its values and results must be of types that the drivers take and give as they are."""

    def __init__(self, query: Select[Any]) -> None:
        self._query = query
        self._compiled: dict[str, SQLCompiler] = {}

    def run(self, driver: Any, dialect: Dialect, values: Mapping[str, Any]) -> list[Any]:
        if (compiled := self._compiled.get(dialect.name)) is None:
            compiled = self._compiled[dialect.name] = self._query.compile(dialect=dialect)
        order = compiled.positiontup
        given = values if order is None else [values[name] for name in order]
        rows: list[Any] = driver.execute(compiled.string, given).fetchall()
        return rows
