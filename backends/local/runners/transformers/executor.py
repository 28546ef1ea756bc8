"""A checkpoint that no family on the kernels computes."""

from __future__ import annotations

from typing import Any

from continuum.backends.local.loading.source import ModelSource
from continuum.backends.local.runners.protocol import Executor, Runner
from continuum.backends.local.runners.transformers.forward import Forward
from continuum.backends.local.runners.transformers.runners import Model, PooledRunner, PrivateRunner
from continuum.backends.local.runners.transformers.trials import examine, length_dependent_rope
from continuum.backends.local.state_kind import Maker, StateKind
from continuum.concurrency import ForkSafe
from continuum.context import StateSpec
from continuum.context.coordinator import Pool
from continuum.errors import InvalidRequest, describe, warn
from continuum.tiers.host_pool import HostPool

UNSTATED_CONTEXT_TOKENS = 2**20
"""For a model with no positions, such as Mamba."""
_CONTEXT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class TransformersExecutor(Executor):
    """What its state is made of shows only in a run, so the first step to compute loads it."""

    def __init__(self, source: ModelSource) -> None:
        self._loader, outer = source.transformers_loader(), source.config()
        self._source, self._config = source, outer.get_text_config(decoder=True)
        if not isinstance(vocab_size := getattr(self._config, "vocab_size", None), int):
            raise InvalidRequest(f"{source.path / 'config.json'} gives no vocab_size")
        self.vocab_size, self.context_tokens = vocab_size, _context_tokens(self._config)
        self.eos_ids = source.eos_ids(outer, self._config)
        self._loading = ForkSafe(lock_rank=-1)
        self._model: Model | None = None

    def state_kind(self) -> StateKind:
        with self._loading.lock:
            if self.known_state_kind is None:
                self._model, objection = self._load()
                maker = Maker.TRANSFORMERS_NO_REUSE if objection else Maker.TRANSFORMERS
                self.known_state_kind = StateKind(maker, self._model.state_shape)
                if objection:
                    warn(
                        f"the state of {self._source.path} cannot be reused safely: {objection}. "
                        "Only whole replies are reused."
                    )
            return self.known_state_kind

    def _load(self) -> tuple[Model, str | None]:
        forward = Forward(self._source, self._loader)
        try:
            return examine(forward, self._config, self.context_tokens)
        except Exception as error:
            cause = error if isinstance(error, InvalidRequest) else describe(error)
            raise InvalidRequest(f"{self._source.path} cannot be run: {cause}") from error

    def make_runner(self, spec: StateSpec, pool: Pool) -> Runner:
        assert self._model and isinstance(pool, HostPool)
        return (PooledRunner if self._model.layout else PrivateRunner)(self._model, pool)


def _context_tokens(config: Any) -> int:
    stated = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    length = next((n for n in stated if isinstance(n, int) and n > 0), UNSTATED_CONTEXT_TOKENS)
    rope = length_dependent_rope(config)
    return int(length * rope["factor"]) if rope and rope["rope_type"] == "dynamic" else length
