"""Cuts a run of items into lists, so that no query or transaction grows without bound."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(islice(rest, count)):
        yield batch


def batched_by_size(
    items: Iterable[T], size_of: Callable[[T], int], full_bytes: int, max_count: float = math.inf
) -> Iterator[list[T]]:
    """A batch ends with the item that brings it to `full_bytes`."""
    batch, size_bytes = [], 0
    for item in items:
        batch.append(item)
        size_bytes += size_of(item)
        if size_bytes >= full_bytes or len(batch) >= max_count:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
