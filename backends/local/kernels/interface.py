"""The kernels' one interface. Activations are fp32 arrays of [rows][columns], a row a token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from continuum.context import PAGE_TOKENS

if TYPE_CHECKING:
    from continuum.backends.local.kernels.quantised import Weight

Array = Any
"""An implementation's own array type. Models slice, index and reshape it, and use only the
elementwise + and *, which every library rounds alike."""
Matrix = Any
"""Weights, in whatever form an implementation multiplies fastest."""

LANES, STRIP, KV_BLOCK = 16, 32, 32  # as in csrc/kernels.h
KV_ITEM_BYTES = {"f32": 4, "f16": 2, "q8_0": 1}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class AttentionShape(NamedTuple):
    """For each KV head, a page holds keys as [head_size][token], then values as [token][padded].

    With "q8_0", their fp16 steps follow as [keys, values][block][token].
    """

    heads: int
    kv_heads: int
    head_size: int
    kv: str = "f32"
    window: int = 0
    """How many tokens a query sees, its own among them; 0 for all."""
    scale: float = 0
    """Of the scores; 0 for head_size ** -0.5."""

    @property
    def padded(self) -> int:
        return round_up(self.head_size, LANES)

    @property
    def kv_blocks(self) -> int:
        return -(-self.head_size // KV_BLOCK) if self.kv == "q8_0" else 0

    @property
    def page_floats(self) -> int:
        """A page's size in words of four bytes: pools hold floats, whatever `kv` is."""
        token_bytes = (self.head_size + self.padded) * KV_ITEM_BYTES[self.kv] + 4 * self.kv_blocks
        return self.kv_heads * PAGE_TOKENS * token_bytes // 4


class GdnShape(NamedTuple):
    """A state is [value head][strip][key_size][STRIP], then the convolution's last inputs."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def recurrent_floats(self) -> int:
        return self.value_heads * self.key_size * round_up(self.value_size, STRIP)

    @property
    def state_floats(self) -> int:
        return self.recurrent_floats + (self.taps - 1) * self.channels


class ClampedSilu(NamedTuple):
    """gpt-oss's (x + 1) * gate * sigmoid(alpha * gate), with |x| and gate at most `limit`."""

    alpha: float
    limit: float


Activation = Literal["silu", "sigmoid", "gelu_tanh"] | ClampedSilu


class Positions(NamedTuple):
    """Where a batch's rows stand in their sequences."""

    spans: NDArray[np.int32]
    """For each sequence: first row, rows, first position, first entry in `table`."""
    table: NDArray[np.int32]
    """The sequences' pages."""
    cos: Array
    sin: Array


class Kernels(Protocol):
    threads: int

    def matrix(self, *parts: Weight) -> Matrix:
        """From [outputs][inputs] in bf16, fp16, fp32 or blocks. Their outputs follow in turn."""

    def array(self, values: NDArray[np.float32]) -> Array:
        """It shares their memory."""

    def to_numpy(self, array: Array) -> NDArray[np.float32]: ...

    def empty(self, rows: int, columns: int) -> Array: ...

    def page_elements(self, shape: AttentionShape) -> int:
        """The columns of the `cache` that `attention` takes."""

    def embed(self, matrix: Matrix, ids: NDArray[np.int32]) -> Array: ...

    def linear(
        self, x: Array, matrix: Matrix, bias: Array | None = None, residual: Array | None = None
    ) -> Array: ...

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        """Each run of `len(weight)` columns by itself."""

    def gate(self, x: Array, gate: Array, activation: Activation) -> Array:
        """x * activation(gate)"""

    def soft_cap(self, x: Array, limit: float) -> Array:
        """limit * tanh(x / limit)"""

    def attention(
        self,
        q: Array,
        k: Array | None,
        v: Array | None,
        cache: Array,
        positions: Positions,
        shape: AttentionShape,
        sinks: Array | None = None,
    ) -> Array:
        """Applies RoPE, writes `k` and `v` to `cache` ([page][floats]), and attends causally.

        Without `k` and `v`, another layer has written them. `sinks` has a score for each head,
        which takes its share of the softmax and has no value.
        """

    def causal_conv(self, x: Array, weight: Array, state: Array) -> Array:
        """SiLU of a depthwise convolution ([tap][channel]) over one sequence; updates `state`."""

    def gdn(
        self,
        qkv: Array,
        a: Array,
        b: Array,
        a_log: Array,
        dt_bias: Array,
        state: Array,
        shape: GdnShape,
        out: Array,
    ) -> None:
        """The gated delta rule over one sequence; updates `state` ([value head][floats])."""
