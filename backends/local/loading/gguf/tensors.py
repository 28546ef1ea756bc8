"""A file's tensors, and the cuts and reorderings that undo a converter's work when one is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as BlockType
from numpy.typing import NDArray

from continuum.backends.local.kernels.quantised import TUNED_TYPES, Quantised, Weight
from continuum.backends.local.loading.gguf.header import Header, Malformed, TensorInfo
from continuum.errors import InvalidRequest

FLOAT_TYPES = {
    BlockType.F32: torch.float32,
    BlockType.F16: torch.float16,
    BlockType.BF16: torch.bfloat16,
}
CONVERTED_TYPE = BlockType.Q8_0
"""What a matrix becomes whose type the kernels do not multiply."""
_CONVERTED_AT_ONCE = 2**18
"""Weights, so that their fp32 form stays in the processor's cache."""

Order = NDArray[np.intp]


@dataclass(frozen=True)
class Part:
    """Some rows of a stored tensor. A stack counts as its matrices, one below the other."""

    info: TensorInfo
    rows: range | Order
    """Of a vector, its elements."""
    input_order: Order | None = None
    """As in `Quantised`."""
    undo: Callable[[torch.Tensor], torch.Tensor] | None = None
    """For a fold. It is given fp32."""
    scale: TensorInfo | None = None
    """A factor for the tensor, or for each matrix of a stack, as NVFP4 has it."""

    @classmethod
    def whole(cls, info: TensorInfo) -> Part:
        return cls(info, range(math.prod(info.shape[:-1] or info.shape)))

    def split(self, *sizes: int) -> list[Part]:
        self.check_rows(sum(sizes))
        spans = zip(sizes, accumulate(sizes), strict=True)
        return [replace(self, rows=self.rows[end - size : end]) for size, end in spans]

    def pick(self, order: Order) -> Part:
        """Row n of the result is row `order[n]`."""
        return replace(self, rows=np.asarray(self.rows)[order])

    def check_rows(self, count: int) -> Part:
        if len(self.rows) != count:
            raise Malformed(
                f"has {len(self.rows)} rows of {self.info.name} where its metadata imply {count}"
            )
        return self

    @property
    def size_bytes(self) -> int:
        return len(self.rows) * self.info.row_bytes if len(self.info.shape) > 1 else 0

    def read(self) -> Weight:
        try:
            return self._read()
        except (OSError, ValueError) as error:
            raise InvalidRequest(
                f"{self.info.name} in {self.info.path} cannot be read: {error}"
            ) from error

    def _read(self) -> Weight:
        info, rows = self.info, self.rows
        # Mapped anew each time, so that the file's pages are not held beside the packed copy.
        mapped = np.memmap(info.path, np.uint8, "r", info.offset, info.size_bytes)
        data = np.asarray(mapped).reshape(-1, info.row_bytes)
        picked = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        if len(info.shape) == 1:
            values = _floats(data, info.type)[0][picked]
        elif info.type in FLOAT_TYPES or self.undo or info.shape[-1] % 32:
            values = _floats(data[picked], info.type)
            values = values.float() * self._factor() if self.scale else values
        elif info.type in TUNED_TYPES and not self.scale:
            return Quantised(data[picked], info.type, self.input_order)
        else:
            blocks = _converted(data[picked], info, self._factor())
            return Quantised(blocks, CONVERTED_TYPE, self.input_order)
        if self.input_order is not None:
            values = values[:, np.argsort(self.input_order)]
        return self.undo(values.float()) if self.undo else values

    def _factor(self) -> float:
        if self.scale is None:
            return 1.0
        factors = Part.whole(self.scale).read().float().flatten()
        return float(factors[self.rows[0] * len(factors) // len(Part.whole(self.info).rows)])


def _floats(data: NDArray[np.uint8], type: BlockType) -> torch.Tensor:
    if type in FLOAT_TYPES:
        return torch.from_numpy(data.copy()).view(FLOAT_TYPES[type])
    return torch.from_numpy(gguf.dequantize(data, type))


def _converted(data: NDArray[np.uint8], info: TensorInfo, factor: float) -> NDArray[np.uint8]:
    shape = gguf.quant_shape_to_byte_shape((len(data), info.shape[-1]), CONVERTED_TYPE)
    blocks, step = np.empty(shape, np.uint8), max(1, _CONVERTED_AT_ONCE // info.shape[-1])

    def convert(start: int) -> None:
        values = gguf.dequantize(data[start : start + step], info.type) * factor
        blocks[start : start + step] = Quantised.of(torch.from_numpy(values), CONVERTED_TYPE).blocks

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # NumPy lets go of the GIL
        list(pool.map(convert, range(0, len(data), step)))
    return blocks


class Parts(dict[str, Part]):
    """By their names in the file, while an architecture rearranges them."""

    @classmethod
    def of(cls, header: Header) -> Parts:
        """Without the towers for images and sound that Ollama keeps in the same file."""
        parts = cls()
        for name, info in header.tensors.items():
            if not name.startswith(("v.", "mm.", "a.")) and not name.endswith(".input_scale"):
                _check_type(info)
                parts[name] = Part.whole(info)
        for name in [name for name in parts if name.endswith(".scale")]:
            weight, scale = parts.get(stem := name.removesuffix("scale") + "weight"), parts[name]
            if weight and math.prod(scale.info.shape) in (1, math.prod(weight.info.shape[:-2])):
                parts[stem] = replace(weight, scale=parts.pop(name).info)
        return parts

    def __missing__(self, name: str) -> Part:
        raise Malformed(f"lacks the tensor {name}")

    def split(self, layer: int, fused: str, sizes: Mapping[str, int]) -> None:
        """Cuts a layer's weight and its bias, if the file has them, into these."""
        for kind in ("weight", "bias"):
            if whole := self.pop(f"blk.{layer}.{fused}.{kind}", None):
                names = (f"blk.{layer}.{name}.{kind}" for name in sizes)
                self.update(zip(names, whole.split(*sizes.values()), strict=True))

    def reorder(self, name: str, order: Order) -> None:
        """Also the bias of a weight."""
        for each in {name, name.replace(".weight", ".bias")} & self.keys():
            self[each] = self[each].check_rows(len(order)).pick(order)

    def unfold(self, name: str, undo: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self[name] = replace(self[name], undo=undo)

    def unstack(self, layer: int, count: int, size: int, hidden_size: int) -> None:
        """Gives each expert its own `ffn_gate.N`, `ffn_up.N` and `ffn_down.N`."""
        stacks = {"gate_up": 2 * size, "gate": size, "up": size, "down": hidden_size}
        for stem, rows in stacks.items():
            if stack := self.pop(f"blk.{layer}.ffn_{stem}_exps.weight", None):
                for n, expert in enumerate(stack.split(*[rows] * count)):
                    self[f"blk.{layer}.ffn_{stem}.{n}.weight"] = expert
        for n in range(count):
            self.split(layer, f"ffn_gate_up.{n}", {f"ffn_gate.{n}": size, f"ffn_up.{n}": size})


def _check_type(info: TensorInfo) -> None:
    if info.type not in FLOAT_TYPES and info.type not in gguf.quants._type_traits:
        raise Malformed(
            f"has the tensor {info.name!r:.80} in {info.type.name}, which the gguf package "
            "cannot dequantise"
        )
