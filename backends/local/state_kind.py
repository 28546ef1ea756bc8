"""What a model's state is made of. It is stored with each reply, so that a hit needs no config."""

from __future__ import annotations

import enum
import struct
from functools import cache
from typing import NamedTuple

_PACKED = struct.Struct(">2I3Q")
TRANSFORMERS_LAYOUT_VERSION = 1
"""Raise it with any change to how the `transformers` runner lays out state."""
LONG_ROPE = " long RoPE"
"""Ends the numerics of a sequence so long that LongRoPE gives all of it other angles."""


class Maker(enum.IntEnum):
    KERNELS = 0
    TRANSFORMERS = 1
    TRANSFORMERS_NO_REUSE = 2
    KERNELS_LONG_ROPE = 3


class StateKind(NamedTuple):
    maker: Maker
    shape: tuple[int, int, int, int]
    """The layers and bytes for each layer, of a page and then of a checkpoint."""

    @property
    def is_reusable(self) -> bool:
        return self.maker is not Maker.TRANSFORMERS_NO_REUSE

    @property
    def has_checkpoints(self) -> bool:
        return self.shape[2] > 0

    def numerics(self, of_kernels: str) -> str:
        if self.maker is Maker.KERNELS_LONG_ROPE:
            return of_kernels + LONG_ROPE
        return of_kernels if self.maker is Maker.KERNELS else transformers_numerics()

    def pack(self) -> bytes:
        return _PACKED.pack(self.maker, *self.shape)

    @classmethod
    def unpack(cls, data: bytes) -> tuple[StateKind, bytes]:
        """Also gives what follows it."""
        fields = _PACKED.unpack_from(data)
        return cls(Maker(fields[0]), fields[1:]), data[_PACKED.size :]


@cache
def transformers_numerics() -> str:
    from importlib.metadata import version

    libraries = " ".join(f"{name} {version(name)}" for name in ("transformers", "torch"))
    return f"{libraries} v{TRANSFORMERS_LAYOUT_VERSION}"
