"""The backend of a group of ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

from continuum.backends.local import LocalBackend
from continuum.backends.local.loading.adapter import Adapted
from continuum.backends.local.state_kind import StateKind
from continuum.backends.parallel.stats import GroupStats
from continuum.backends.standalone import portable_name
from continuum.calls import Request
from continuum.context import StateSpec
from continuum.errors import BackendError, InvalidRequest
from continuum.protocols import Context, Events
from continuum.sizes import check_count

if TYPE_CHECKING:
    from continuum.backends.parallel.model import GroupModel
    from continuum.backends.parallel.prefill import PrefillServer


class ParallelBackend(LocalBackend):
    """Local models on the `tp * pp` ranks of a `torchrun` job, on their CPUs.

    Every rank makes one; rank 0 uses it, and the others `follow`. With one rank it needs no
    `torchrun`. A rank that is silent for `timeout` seconds in a step ends the group.

    With `prefill`, the address of another group's `serve_prefill`, that group computes each prompt
    of which `min_prefill_tokens` are lacking here. If it is silent for `prefill_timeout` seconds,
    or fails, this one does. Other `settings` are `LocalBackend`'s; no tokens are drafted.
    """

    def __init__(
        self,
        tp: int = 1,
        pp: int = 1,
        *,
        timeout: float = 120.0,
        prefill: str | None = None,
        prefill_timeout: float = 10.0,
        min_prefill_tokens: int = 64,
        **settings: Any,
    ) -> None:
        if check_count(tp, "tp").bit_count() != 1:
            raise InvalidRequest(f"tp must be a power of two, not {tp}")
        for name, seconds in (("timeout", timeout), ("prefill_timeout", prefill_timeout)):
            if not isinstance(seconds, int | float) or not 1 <= seconds < 1e9:
                raise InvalidRequest(f"{name} must be a second at least, not {seconds!r}")
        if (device := settings.pop("device", "cpu")) not in ("auto", "cpu"):
            raise InvalidRequest(f"a group of ranks runs on the CPU, not on {device!r}")
        if settings.get("kernels") == "transformers":
            raise InvalidRequest("a group of ranks runs on the kernels, not through transformers")
        super().__init__("cpu", **settings)

        from continuum.backends.parallel.group import Group
        from continuum.backends.parallel.handover import Prefiller

        self.stats, self._prefiller = GroupStats(), None
        if prefill is not None:
            min_tokens = check_count(min_prefill_tokens, "min_prefill_tokens")
            self._prefiller = Prefiller(prefill, prefill_timeout, min_tokens, self.stats)
        self._group = Group(tp, check_count(pp, "pp"), self.device, timeout)
        self.rank = self._group.ranks.rank

    def follow(self) -> None:
        """On a rank other than 0, computes until rank 0 closes its backend or ends."""
        if self.rank == 0:
            raise InvalidRequest("rank 0 leads; only the other ranks follow")
        self._group.follow()

    def serve_prefill(
        self, models: Sequence[str], address: str = "127.0.0.1:0", memory: int | str = "2GB"
    ) -> PrefillServer:
        """Prefills `models` (hub names or folders) for other groups, until the result is closed."""
        from continuum.backends.parallel.prefill import PrefillServer

        return PrefillServer(self, models, address, memory)

    def close(self) -> None:
        """Close the sessions first: they may still be reading state from the ranks."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(self, request: Request, context: Context) -> Events:
        context.cache.add_mirror(self)
        return super().submit(request, context)

    def prefetch(
        self,
        request: Request,
        context: Context,
        on_computed: Callable[[int], object],
        min_tokens: int,
    ) -> Future[int]:
        context.cache.add_mirror(self)
        return super().prefetch(request, context, on_computed, min_tokens)

    def clear(self, *, namespace: str | None = None, model: str | None = None) -> None:
        """A session's `forget` calls it, so that the ranks and the prefilling group do too."""
        with suppress(BackendError):  # a group that has failed serves no state again
            self._group.flush()
        if self._prefiller:
            self._prefiller.clear(namespace, model)

    def open(self, name: str, context: Context) -> tuple[GroupModel, StateSpec]:
        model = cast("GroupModel", self._model(name, context))
        return model, self._spec(model.executor.state_kind(), context)

    def _open(self, name: str) -> GroupModel:
        from continuum.backends.parallel.executor import GroupExecutor
        from continuum.backends.parallel.model import GroupModel

        if self.rank:
            raise InvalidRequest(f"only rank 0 takes calls; rank {self.rank} must `follow`")
        if isinstance(source := self._sources[name], Adapted):
            source.refuse()
        executor = GroupExecutor(portable_name(name), source, self.device, self._group, self.stats)
        return GroupModel(source, executor, self._prefiller)

    def _spec(self, kind: StateKind, context: Context) -> StateSpec:
        spec, ranks = super()._spec(kind, context), self._group.ranks
        return replace(spec, numerics=f"{spec.numerics} tp{ranks.tp} pp{ranks.pp}")
