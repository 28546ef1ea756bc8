"""Where each part of a `transformers` cache lies in pages and in a checkpoint.

It is found by comparing the caches of two short runs. What grows by a row for each token goes into
pages. What cannot be cut back (a window, a recurrent state) goes into the checkpoint.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from continuum.backends.local.runners.transformers.forward import Cache
from continuum.context import PAGE_TOKENS

Path = tuple[Any, ...]

# Any other class may hold what short runs do not show, such as a summary of every 128 tokens.
_KNOWN_CLASSES = {
    "DynamicCache",
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_CONSTANTS = (type(None), bool, int, float, str, type, torch.dtype, torch.device)


class Unsafe(Exception):
    """Says why a model's state cannot be reused."""


@dataclass(frozen=True, slots=True)
class Part:
    """A tensor as rows of floats: one for each token, or a single one if `axis` is None."""

    columns: slice
    """In a token's row of a page, or in the checkpoint."""
    row_shape: tuple[int, ...]
    axis: int | None = None
    window: int = 1
    """How many rows the checkpoint has room for."""

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor[None] if self.axis is None else tensor.movedim(self.axis, 0)

    def tensor(self, rows: Tensor) -> Tensor:
        return rows[0] if self.axis is None else rows.movedim(0, self.axis)

    def kept(self, state: Tensor, num_tokens: int) -> Tensor:
        """A view of the rows that it has in a checkpoint."""
        return state[self.columns].view(self.window, *self.row_shape)[:num_tokens]


class Layout:
    def __init__(self, samples: dict[int, Cache], context_tokens: int) -> None:
        """`samples` are two caches, by how many tokens each has seen."""
        (few, first), (many, self._pattern) = sorted(samples.items())
        self.row_floats = self.state_floats = 0
        self._paged: dict[Path, Part] = {}
        self._kept: dict[Path, Part] = {}
        self._counters: set[Path] = set()
        before, after = _leaves(first), _leaves(self._pattern)
        if before.keys() != after.keys():
            raise Unsafe("its cache changes its structure as it grows")
        for path, b in after.items():
            a, name = before[path], ".".join(map(str, path))
            if _count(a) == few and _count(b) == many:
                self._counters.add(path)
            elif isinstance(a, Tensor) and isinstance(b, Tensor) and b.dtype == torch.float32:
                window = after.get((*path[:-1], "sliding_window"), context_tokens)
                if path[-1] in ("keys", "values") and window < context_tokens:
                    # transformers keeps one token fewer: the next one completes the window.
                    self._keep(path, b.select(-2, 0), b.ndim - 2, window - 1)
                elif a.shape == b.shape:
                    self._keep(path, b)
                else:
                    self._page(path, b, _growing_axis(a, b, few, many, name))
            elif not (torch.equal(a, b) if isinstance(b, Tensor) else a == b):
                raise Unsafe(f"{name} in its cache changes in a way that is not known")
        if not self._paged and not self._kept:
            raise Unsafe("it hands back no state")

    def _page(self, path: Path, tensor: Tensor, axis: int) -> None:
        row, first = tensor.select(axis, 0), self.row_floats
        self.row_floats += row.numel()
        self._paged[path] = Part(slice(first, self.row_floats), tuple(row.shape), axis)

    def _keep(self, path: Path, row: Tensor, axis: int | None = None, window: int = 1) -> None:
        first = self.state_floats
        self.state_floats += window * row.numel()
        self._kept[path] = Part(slice(first, self.state_floats), tuple(row.shape), axis, window)

    def read(self, pages: Tensor, state: Tensor, num_tokens: int) -> Cache:
        """`pages` is a copy of the sequence's, [page][token][row_floats]. The cache views it."""
        rows = pages.flatten(0, 1)[:num_tokens]

        def restored(path: Path, leaf: Any) -> Any:
            if part := self._paged.get(path):
                return part.tensor(rows[:, part.columns].unflatten(1, part.row_shape))
            if part := self._kept.get(path):
                return part.tensor(part.kept(state, num_tokens).clone())
            if isinstance(leaf, Tensor):
                return torch.full_like(leaf, num_tokens) if path in self._counters else leaf.clone()
            return num_tokens if path in self._counters else leaf

        return _mapped(self._pattern, restored)

    def write(
        self, cache: Cache, pages: Tensor, table: list[int], state: Tensor, new: range
    ) -> None:
        """Saves a cache whose last tokens stand at the positions `new`."""
        leaves = _leaves(cache)
        if self._paged:
            added = [part.rows(leaves[path])[new.start :] for path, part in self._paged.items()]
            assert all(len(rows) == len(new) for rows in added), "a paged part stopped growing"
            where = [table[at // PAGE_TOKENS] for at in new], [at % PAGE_TOKENS for at in new]
            pages[where] = torch.cat([rows.flatten(1) for rows in added], dim=1)
        for path, part in self._kept.items():
            rows, room = part.rows(leaves[path]), part.kept(state, new.stop)
            assert rows.shape == room.shape, "a part of the checkpoint changed its shape"
            room.copy_(rows)


def _count(leaf: Any) -> int | None:
    is_integer = isinstance(leaf, Tensor) and leaf.numel() == 1 and not leaf.is_floating_point()
    return int(leaf) if is_integer or type(leaf) is int else None


def _growing_axis(a: Tensor, b: Tensor, few: int, many: int, name: str) -> int:
    changes = {
        n: pair for n, pair in enumerate(zip(a.shape, b.shape, strict=False)) if len({*pair}) > 1
    }
    if a.ndim != b.ndim or list(changes.values()) != [(few, many)]:
        raise Unsafe(f"{name} in its cache neither keeps its size nor grows with each token")
    return next(iter(changes))


def _leaves(cache: Cache) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    _mapped(cache, leaves.setdefault)
    return leaves


def _mapped(node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of a cache, with each tensor and each plain value changed."""
    kind = type(node)
    if isinstance(node, (Tensor, *_CONSTANTS)):
        return change(path, node)
    if kind is dict:
        return {key: _mapped(each, change, (*path, key)) for key, each in node.items()}
    if kind in (list, tuple):
        return kind(_mapped(each, change, (*path, n)) for n, each in enumerate(node))
    if kind.__module__ != "transformers.cache_utils" or kind.__name__ not in _KNOWN_CLASSES:
        raise Unsafe(f"its cache holds a {kind.__name__}, whose content is not known")
    twin = copy.copy(node)
    vars(twin).update(_mapped(vars(node), change, path))
    return twin
