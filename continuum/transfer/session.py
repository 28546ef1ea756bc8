"""One rank's state, and its part in one transfer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from continuum.errors import InvalidRequest
from continuum.transfer.frames import Connection
from continuum.transfer.layout import CacheState
from continuum.transfer.plan import Share

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CacheManager:
    """Views of the memory in which one rank keeps its shard, with any strides but the last.

    What one head has in one block or state (the `...`) moves as it is, so both sides must have
    the same shape there, and the same `encoding`: their name for its inner order.
    """

    pages: Tensor | None
    """[handle][layer][KV head][...]; None on a stage with no attention layers."""
    recurrent: Tensor | None = None
    """[handle][layer][value head][...]"""
    conv: Tensor | None = None
    """[handle][layer][taps - 1][channel], with this rank's channels of Q, then of K, then of V."""
    encoding: str = ""

    def check(self, config: CacheState, rank: int) -> None:
        pp, state, group = config.place(rank).pp, config.recurrent, config.group_size
        wanted: dict[str, tuple[str, tuple[int, ...]]] = {}
        if layers := config.layers_per_pp[pp]:
            wanted["pages"] = config.dtype, (layers, config.kv_heads_per_rank)
        if state and (layers := state.layers_per_pp[pp]):
            wanted["recurrent"] = state.dtype, (layers, state.value_heads // group)
            wanted["conv"] = state.dtype, (layers, state.taps - 1, sum(state.sections) // group)
        for name, (dtype, shape) in wanted.items():
            view: Tensor | None = getattr(self, name)
            if (
                view is None
                or view.ndim < 4
                or view.stride(-1) != 1
                or (str(view.dtype), view.shape[1 : 1 + len(shape)]) != (f"torch.{dtype}", shape)
            ):
                found = "none" if view is None else f"{view.dtype} {list(view.shape)}"
                raise InvalidRequest(
                    f"rank {rank} needs `{name}` of {dtype} [handle, {str(shape)[1:-1]}, ...] with "
                    f"a dense last dimension, but its cache manager has {found}"
                )

    def cells(self, share: Share) -> list[object]:
        """What the peer's memory must have in common with ours, beyond their layouts."""
        kinds = ((self.pages, share.layers), (self.recurrent, share.recurrent_layers))
        shapes = [list(view.shape[3:]) for view, layers in kinds if layers and view is not None]
        return [self.encoding, *shapes]

    def views(self, share: Share, blocks: Sequence[int], state: int | None) -> Iterator[Tensor]:
        """A share of these handles, as bytes, in the order in which it travels."""
        import torch

        if share.layers:
            assert self.pages is not None
            pages = self.pages[:, share.layers, share.heads].view(torch.uint8)
            yield from (pages[handle] for handle in blocks)
        if layers := share.recurrent_layers:
            assert self.recurrent is not None and self.conv is not None and state is not None
            yield self.recurrent[state, layers, share.recurrent_heads].view(torch.uint8)
            yield from (self.conv[state, layers, :, c].view(torch.uint8) for c in share.channels)


@dataclass
class TransferSession:
    """What one rank sends or receives of one request. `dest_config` is the other side."""

    connections: Sequence[Connection] | Mapping[int, Connection]
    """One for each of `get_counterparts`, in its order; or by the peer's rank."""
    self_config: CacheState
    self_idx: int
    dest_config: CacheState
    model: str
    namespace: str
    keys: Sequence[bytes]
    """For each block of the request, a digest of the tokens up to its end."""
    blocks: Sequence[int]
    """Their handles. A CP rank has every `cp`-th block, from its own index on."""
    state: int | None = None
    """The handle of the recurrent state that has seen exactly these tokens."""
    num_cached: int = 0
    """How many of the first blocks the receiver has. Their handles are left alone."""
    sender_reuses: bool = True
    timeout: float = 30.0
    """For a buffer to come free. Connections have their own."""
    bytes_moved: int = 0
    """Of state, so far."""
