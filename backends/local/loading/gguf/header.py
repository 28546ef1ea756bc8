"""The metadata and the list of tensors at the start of a GGUF file.

`gguf.GGUFReader` makes several arrays for each string, which costs ten seconds and half a gigabyte
on a vocabulary of 150,000 tokens, and it trusts every count.
"""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
from gguf import GGUFValueType as Kind

from continuum.errors import InvalidRequest

T = TypeVar("T")

MAX_HEADER_BYTES, MAX_ENTRIES, MAX_ITEMS = 2**27, 2**17, 2**21
_REQUIRED: Any = object()
_LENGTH = struct.Struct("<Q")
_FORMATS = {
    Kind.UINT8: "B",
    Kind.UINT16: "H",
    Kind.UINT32: "I",
    Kind.UINT64: "Q",
    Kind.INT8: "b",
    Kind.INT16: "h",
    Kind.INT32: "i",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}


class Malformed(Exception):
    """Says what is wrong with a file, to follow its name."""


class TensorInfo(NamedTuple):
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    """As torch has it, with the inputs last."""
    type: GGMLQuantizationType

    @property
    def is_quantised(self) -> bool:
        return GGML_QUANT_SIZES[self.type][0] > 1

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    """In a key, `{arch}` stands for the architecture's name, as in `gguf.Keys`."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        if not isinstance(name := self.metadata.get("general.architecture"), str):
            raise Malformed("names no architecture")
        return name

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        key = key.replace("{arch}", self.architecture)
        if key not in self.metadata:
            if default is _REQUIRED:
                raise Malformed(f"lacks {key}")
            return default
        value = self.metadata[key]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise Malformed(f"has {value!r:.40} for {key}, which must be of type {kind.__name__}")
        return value

    def items(self, key: str, kind: type[T], default: list[T] = _REQUIRED) -> list[T]:
        values: list[T] = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise Malformed(f"has {values[0]!r:.40} in {key}, a list of {kind.__name__}")
        return values

    def size(self, key: str, default: int = _REQUIRED, most: int = 2**20) -> int:
        """A count or a width. Ollama gives some as a list, with 0 for the layers that have none."""
        key = key.replace("{arch}", self.architecture)
        if isinstance(self.metadata.get(key), list):
            if len(sizes := set(self.items(key, int)) - {0}) != 1:
                raise Malformed(f"has layers that differ in {key}")
            [size] = sizes
        else:
            size = self.get(key, int, default)
        if size != default and not 0 < size <= most:
            raise Malformed(f"has {size} for {key}, which must be from 1 to {most}")
        return size


def read_header(paths: Sequence[Path]) -> Header:
    """Of a model in one file or several. The first part has the metadata."""
    parts: dict[int, Header] = {}
    tensors: dict[str, TensorInfo] = {}
    for path in paths:
        part = _read_file(path)
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if count != len(paths) or number not in range(len(paths)) or number in parts:
            raise InvalidRequest(
                f"{path} has split.no {number!r:.20} and split.count {count!r:.20}, but "
                f"{len(paths)} parts were found; they must keep their names, such as "
                "model-00001-of-00003.gguf"
            )
        if twice := tensors.keys() & part.tensors.keys():
            raise InvalidRequest(f"{path} repeats the tensor {min(twice)!r:.80} of another part")
        parts[number] = part
        tensors |= part.tensors
    return Header(parts[0].metadata, tensors)


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise Malformed("is not a GGUF file: it does not begin with 'GGUF'")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    except Malformed as error:
        raise InvalidRequest(f"{path} {error}") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 4
        self._end = min(len(data), MAX_HEADER_BYTES)

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version >= 2**24 else f"of version {version}"
            raise Malformed(f"is {kind}; little-endian GGUF of version 2 or 3 is read")
        num_tensors, num_keys = self._count("tensors"), self._count("keys")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        tensors = {info.name: info for info in (self._tensor() for _ in range(num_tensors))}
        if (len(tensors), len(metadata)) != (num_tensors, num_keys):
            raise Malformed("is malformed: a key or a tensor is listed twice")
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise Malformed(f"is malformed: its alignment is {alignment!r:.40}")
        end = start = self._at + -self._at % alignment
        for info in sorted(tensors.values(), key=lambda info: info.offset):
            # As llama.cpp demands. A gap would mean a wrong type or shape.
            if start + info.offset != end + -end % alignment:
                raise Malformed(f"is malformed: the tensor {info.name!r:.80} is out of place")
            tensors[info.name] = info._replace(offset=start + info.offset)
            end = start + info.offset + info.size_bytes
        if tensors and end > len(self._data):
            raise Malformed(f"is cut short: it has {len(self._data):,} bytes of {end:,}")
        return Header(metadata, tensors)

    def _tensor(self) -> TensorInfo:
        name = self._string()
        shape = self._numbers("Q", self._count("dimensions", 4, "I"))[::-1]
        type_id, offset = self._number("I"), self._number("Q")
        if type_id not in GGML_QUANT_SIZES:
            raise Malformed(
                f"has the tensor {name!r:.80} in type {type_id}, unknown to the gguf package"
            )
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[type_id][0]:
            raise Malformed(f"is malformed: the tensor {name!r:.80} has the shape {shape}")
        return TensorInfo(name, self._path, offset, shape, GGMLQuantizationType(type_id))

    def _value(self, kind: Kind) -> Any:
        if kind != Kind.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count("items in a list", MAX_ITEMS))

    def _values(self, kind: Kind, count: int) -> list[Any]:
        if kind == Kind.STRING:
            return [self._string() for _ in range(count)]
        if kind not in _FORMATS:
            raise Malformed(f"is malformed: it has a value of type {kind} at byte {self._at:,}")
        return list(self._numbers(_FORMATS[kind], count))

    def _count(self, what: str, most: int = MAX_ENTRIES, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > most:
            raise Malformed(f"is malformed: it claims {count:,} {what}, of at most {most:,}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _string(self) -> str:
        return self._bytes(*_LENGTH.unpack(self._bytes(8))).decode(errors="replace")

    def _bytes(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > self._end:
            raise Malformed(f"is cut short or malformed: its header breaks off at byte {start:,}")
        return self._data[start : self._at]
