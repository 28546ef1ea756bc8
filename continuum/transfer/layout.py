"""How one group of ranks shards a model's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from continuum.errors import InvalidRequest
from continuum.sizes import check_count


class Place(NamedTuple):
    """A rank's index along each kind of parallelism."""

    pp: int
    cp: int
    tp: int


@dataclass(frozen=True)
class RecurrentState:
    """The Gated DeltaNet layers of a hybrid model. Heads are the whole model's, not a rank's."""

    layers_per_pp: Sequence[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int = 4
    """The convolution's width. Its state is the last `taps - 1` inputs."""
    dtype: str = "float32"

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers_per_pp", _stages(self.layers_per_pp))
        for name in ("key_heads", "value_heads", "key_size", "value_size", "taps"):
            check_count(getattr(self, name), name)

    @property
    def sections(self) -> tuple[int, int, int]:
        """The convolution's channels for Q, K and V."""
        keys = self.key_heads * self.key_size
        return keys, keys, self.value_heads * self.value_size


@dataclass(frozen=True)
class CacheState:
    """One side of a transfer. A rank's number is `pp * TP * CP + cp * TP + tp`.

    `layers_per_pp` counts attention layers, of which a hybrid model's stage may have none. Under
    attention DP, each of `dp_size` parts of the TP ranks has requests of its own, and `dp_rank`
    is the part that has this one.
    """

    layers_per_pp: Sequence[int]
    kv_heads_per_rank: int
    tp: int
    cp: int = 1
    attention_dp: bool = False
    dp_size: int = 1
    dp_rank: int = 0
    head_size: int = 64
    tokens_per_block: int = 64
    dtype: str = "float32"
    attention: Literal["gqa", "mla"] = "gqa"
    recurrent: RecurrentState | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers_per_pp", _stages(self.layers_per_pp))
        for name in ("kv_heads_per_rank", "tp", "cp", "dp_size", "head_size", "tokens_per_block"):
            check_count(getattr(self, name), name)
        if self.attention not in ("gqa", "mla"):
            raise InvalidRequest(f"attention must be 'gqa' or 'mla', not {self.attention!r}")
        if check_count(self.dp_rank, "dp_rank", minimum=0) >= self.dp_size:
            raise InvalidRequest(f"dp_rank {self.dp_rank} is not below dp_size {self.dp_size}")
        if self.attention_dp and self.tp % self.dp_size:
            raise InvalidRequest(f"dp_size {self.dp_size} does not divide tp {self.tp}")
        for name, size in (("tp (for each DP rank)", self.group_size), ("cp", self.cp)):
            if size.bit_count() != 1:
                raise InvalidRequest(f"{name} must be a power of two, not {size}")
        if recurrent := self.recurrent:
            if len(recurrent.layers_per_pp) != self.pp:
                raise InvalidRequest(f"the recurrent layers must have {self.pp} stages too")
            if recurrent.key_heads % self.group_size or recurrent.value_heads % self.group_size:
                raise InvalidRequest(
                    f"{recurrent.key_heads} recurrent key heads and {recurrent.value_heads} "
                    f"value heads cannot be split among {self.group_size} ranks"
                )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> CacheState:
        """The inverse of `dataclasses.asdict`."""
        recurrent = values.get("recurrent")
        return cls(**{**values, "recurrent": recurrent and RecurrentState(**recurrent)})

    @property
    def pp(self) -> int:
        return len(self.layers_per_pp)

    @property
    def num_ranks(self) -> int:
        return self.pp * self.cp * self.tp

    @property
    def group_size(self) -> int:
        """How many TP ranks share one request's heads."""
        return self.tp // self.dp_size if self.attention_dp else self.tp

    @property
    def group_index(self) -> int:
        return self.dp_rank if self.attention_dp else 0

    @property
    def num_heads(self) -> int:
        """The KV heads that a request's TP ranks hold, duplicates included."""
        return self.kv_heads_per_rank * self.group_size

    def place(self, rank: int) -> Place:
        if not 0 <= rank < self.num_ranks:
            raise InvalidRequest(f"there is no rank {rank} among {self.num_ranks}")
        return Place(rank // (self.cp * self.tp), rank // self.tp % self.cp, rank % self.tp)

    def rank(self, place: Place) -> int:
        return (place.pp * self.cp + place.cp) * self.tp + place.tp


def _stages(layers_per_pp: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(layers_per_pp, Sequence) or not sum(
        check_count(layers, "a stage's layers", minimum=0) for layers in layers_per_pp
    ):
        raise InvalidRequest(
            f"layers_per_pp must list each stage's layers, one at least, not {layers_per_pp!r:.80}"
        )
    return tuple(layers_per_pp)
