"""`session.step`: options for calls whose own arguments have no room for ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from continuum.calls import ReuseStepRecord
from continuum.errors import InvalidRequest
from continuum.pipeline.call import OWN_OPTIONS, check_own_options

_OPTIONS = OWN_OPTIONS - {"model", "stream"}
_open: ContextVar[tuple[StepBlock, ...]] = ContextVar("continuum_step_blocks", default=())


class StepBlock:
    """It covers its own thread or task, and the tasks started within it. Inner blocks win."""

    def __init__(
        self,
        owner: object,
        tenant: str | None,
        defaults: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        if unknown := options.keys() - _OPTIONS:
            raise InvalidRequest(
                f"step takes {', '.join(sorted(_OPTIONS))}; give {min(unknown)!r} to the call"
            )
        check_own_options(options)
        self.records: list[ReuseStepRecord] = []
        """Of the calls begun in the block, each once it has ended."""
        self.owner, self.tenant = owner, tenant
        self.options = {**defaults, **{n: v for n, v in options.items() if v is not None}}

    def __enter__(self) -> Self:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.set(tuple(block for block in _open.get() if block is not self))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()


class Surroundings(NamedTuple):
    namespace: str
    options: Mapping[str, Any]
    records: Sequence[list[ReuseStepRecord]]


def surroundings(
    owner: object, namespace: str, names_tenant: bool, defaults: Mapping[str, Any]
) -> Surroundings:
    """A caller's own settings, under the blocks that are open on its session.

    A caller that names its tenant keeps it, and takes nothing from another tenant's block.
    """
    records = []
    for block in _open.get():
        is_foreign = names_tenant and block.tenant not in (None, namespace)
        if block.owner is owner and not is_foreign:
            namespace = namespace if block.tenant is None else block.tenant
            defaults = {**defaults, **block.options}
            records.append(block.records)
    return Surroundings(namespace, defaults, records)
