"""Queries on the way of a hit, made as cheap as they can be."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Dialect, Select, TypeDecorator


class _Compiled(NamedTuple):
    text: str
    order: list[str] | None
    """Of the values, for a driver that takes them by position."""
    decoders: Sequence[tuple[int, Callable[[Any, Dialect], Any]]]


class Statement:
    """A query that is compiled once for each database, and run by its driver.

    SQLAlchemy takes ten times as long over a lookup by key as SQLite does. The values must be of
    types that the drivers take as they are.
    """

    def __init__(self, query: Select[Any]) -> None:
        self._query = query
        self._compiled: dict[str, _Compiled] = {}

    def _compile(self, dialect: Dialect) -> _Compiled:
        compiled = self._query.compile(dialect=dialect)
        kinds = (column.type.dialect_impl(dialect) for column in self._query.selected_columns)
        decoders = [
            (number, kind.process_result_value)
            for number, kind in enumerate(kinds)
            if isinstance(kind, TypeDecorator)
        ]
        self._compiled[dialect.name] = _Compiled(compiled.string, compiled.positiontup, decoders)
        return self._compiled[dialect.name]

    def run(self, driver: Any, dialect: Dialect, values: Mapping[str, Any]) -> list[Any]:
        text, order, decoders = self._compiled.get(dialect.name) or self._compile(dialect)
        given = values if order is None else [values[name] for name in order]
        rows: list[Any] = driver.execute(text, given).fetchall()
        if decoders:
            rows = list(map(list, rows))
            for row in rows:
                for number, decode in decoders:
                    row[number] = decode(row[number], dialect)
        return rows
