"""When a session tries to reuse anything."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from continuum.sizes import check_count


class CacheMode(enum.StrEnum):
    """A call's `cache` option."""

    USE = "use"
    STATE = "state"
    REPLY = "reply"
    REFRESH = "refresh"
    OFF = "off"
    ONLY = "only"

    def __init__(self, name: str) -> None:
        self.uses_state = name in ("use", "state", "refresh")
        self.reads_replies = name in ("use", "reply", "only")
        self.writes_replies = name in ("use", "reply", "refresh")


class ReusePolicyKind(enum.Enum):
    ALWAYS = "always"
    NEVER = "never"
    THRESHOLD_PREFIX_LEN = "threshold_prefix_len"


@dataclass(frozen=True, slots=True)
class ReusePolicy:
    """`never` reads and writes no tier. `threshold` leaves short prefixes of model state unused."""

    kind: ReusePolicyKind = ReusePolicyKind.ALWAYS
    min_prefix_len: int = 0

    def __post_init__(self) -> None:
        check_count(self.min_prefix_len, "min_prefix_len", minimum=0)

    @classmethod
    def always(cls) -> ReusePolicy:
        return cls(ReusePolicyKind.ALWAYS)

    @classmethod
    def never(cls) -> ReusePolicy:
        return cls(ReusePolicyKind.NEVER)

    @classmethod
    def threshold(cls, min_len: int) -> ReusePolicy:
        return cls(ReusePolicyKind.THRESHOLD_PREFIX_LEN, min_len)

    def should_attempt(self, input_tokens: object, potential_prefix_len: int) -> bool:
        if self.kind is ReusePolicyKind.THRESHOLD_PREFIX_LEN:
            return potential_prefix_len >= self.min_prefix_len
        return self.kind is ReusePolicyKind.ALWAYS
