"""What goes over a connection: a header of fixed size, then the payload that it vouches for."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import orjson
from xxhash import xxh3_64_intdigest

from continuum.errors import BackendError
from continuum.keys import digest

if TYPE_CHECKING:
    from torch import Tensor

MAGIC, VERSION = b"CKVT", 1
MAX_MESSAGE_BYTES = 1 << 16


class TransferError(BackendError):
    """State did not arrive whole. Nothing of it may be used, nor the connections again."""


class Connection(Protocol):
    """An ordered channel to one peer rank, for flat tensors of bytes.

    Each call returns once the tensor may be touched again, or raises `TransferError` in time.
    """

    def send(self, data: Tensor) -> None: ...

    def recv(self, into: Tensor) -> None:
        """`into` has the size of what was sent."""


class _Header(NamedTuple):
    magic: bytes
    version: int
    model: bytes
    namespace: bytes
    number: int
    size_bytes: int
    checksum: int


_FIELDS = struct.Struct(">4sI32s32sQQQ")
HEADER_BYTES = _FIELDS.size + 8  # and a checksum of its own, since a wrong size cannot be received


class Frames:
    """One transfer's frames over one connection, numbered in each direction."""

    def __init__(self, connection: Connection, model: str, namespace: str) -> None:
        self._connection = connection
        self._model, self._namespace = digest(model), digest(namespace)
        self._num_sent = self._num_received = 0

    def send(self, payload: Tensor) -> None:
        owner = (self._model, self._namespace)
        fields = _FIELDS.pack(
            MAGIC, VERSION, *owner, self._num_sent, len(payload), _checksum(payload)
        )
        self._connection.send(_tensor(fields + xxh3_64_intdigest(fields).to_bytes(8)))
        self._connection.send(payload)
        self._num_sent += 1

    def recv(self, into: Tensor) -> None:
        header = self._recv_header()
        if header.size_bytes != len(into):
            raise TransferError(f"a frame has {header.size_bytes} bytes, not {len(into)}")
        self._recv_payload(header, into)
        if reason := self._why_foreign(header):
            raise TransferError(reason)

    def send_message(self, message: dict[str, Any]) -> None:
        self.send(_tensor(orjson.dumps(message)))

    def recv_message(self) -> dict[str, Any]:
        """One about another model or namespace reads as a refusal, so that it can be answered."""
        header = self._recv_header()
        if not 0 < header.size_bytes <= MAX_MESSAGE_BYTES:
            raise TransferError(f"a frame of {header.size_bytes} bytes came in place of a message")
        self._recv_payload(header, payload := _tensor(bytes(header.size_bytes)))
        if reason := self._why_foreign(header):
            return {"refusal": reason}
        message: dict[str, Any] = orjson.loads(payload.numpy().tobytes())
        return message

    def _recv_header(self) -> _Header:
        self._connection.recv(received := _tensor(bytes(HEADER_BYTES)))
        data = received.numpy().tobytes()
        header = _Header(*_FIELDS.unpack_from(data))
        if header.magic != MAGIC or xxh3_64_intdigest(data[:-8]).to_bytes(8) != data[-8:]:
            raise TransferError("a frame's header is damaged")
        if header.version != VERSION:
            raise TransferError(f"the peer's frames have version {header.version}, not {VERSION}")
        if header.number != self._num_received:
            raise TransferError(f"frame {header.number} came in place of {self._num_received}")
        self._num_received += 1
        return header

    def _recv_payload(self, header: _Header, into: Tensor) -> None:
        self._connection.recv(into)
        if _checksum(into) != header.checksum:
            raise TransferError(f"frame {header.number} is damaged")

    def _why_foreign(self, header: _Header) -> str | None:
        if header.model != self._model:
            return "the two sides have different models"
        if header.namespace != self._namespace:
            return "the two sides are in different namespaces"
        return None


def _tensor(data: bytes) -> Tensor:
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _checksum(payload: Tensor) -> int:
    return xxh3_64_intdigest(payload.cpu().numpy().data)
