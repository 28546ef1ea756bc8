"""Statements on the way of every call, made as cheap as they can be."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Dialect,
    Select,
    Table,
    bindparam,
    exists,
    insert,
    select,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.types import TypeDecorator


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


def new_value(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """What an `Addition` was given for a column."""
    return bindparam(f"new_{column.name}", type_=column.type)


class Addition:
    """Inserts a row unless its key is in one of the tables: one statement, which needs no turn."""

    def __init__(self, table: Table, *others: Table, **computed: ColumnElement[Any]) -> None:
        values = {c.name: new_value(c) for c in table.c if c.name != "id"} | computed
        is_new = (~exists().where(each.c.key == values["key"]) for each in (table, *others))
        row = select(*values.values()).where(*is_new)
        adding = insert(table).from_select(list(values), row)
        self._statement = adding.execution_options(preserve_rowcount=True)

    @cached_property
    def _for_sqlite(self) -> tuple[str, list[tuple[str, Any]]]:
        """Its text, and for each place in it the column, or else the constant."""
        compiled = self._statement.compile(dialect=sqlite.dialect())
        names = compiled.positiontup or ()
        return compiled.string, [(n.removeprefix("new_"), compiled.params[n]) for n in names]

    def run(self, row: Mapping[str, Any], connection: Connection) -> bool:
        driver = connection.connection.driver_connection
        if isinstance(driver, sqlite3.Connection):  # through SQLAlchemy it takes half as long again
            text, places = self._for_sqlite
            given = [row[name] if constant is None else constant for name, constant in places]
            return driver.execute(text, given).rowcount > 0
        values = {f"new_{name}": value for name, value in row.items()}
        return connection.execute(self._statement, values).rowcount > 0
