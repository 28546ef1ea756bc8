"""A prompt's images: where they stand, how they are keyed, and what a chunk needs of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from continuum.backends.local.runners.protocol import Chunk
from continuum.calls import Message
from continuum.context.media import MediaItem, keyed_tokens

if TYPE_CHECKING:
    from continuum.backends.local.chat.vision import Vision


@dataclass(frozen=True, slots=True)
class Image:
    """One that has been checked and measured, but not encoded."""

    content: bytes = field(repr=False)
    key: bytes
    rows: int
    columns: int
    """Both in tokens."""

    @property
    def num_tokens(self) -> int:
        return self.rows * self.columns


class Placed(NamedTuple):
    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


def image_urls(messages: Sequence[Message]) -> dict[str, str]:
    """In order, each under the name of its place in the request."""
    return {
        f"messages[{m}].content[{p}]": link["url"] if isinstance(link, dict) else link
        for m, message in enumerate(messages)
        if isinstance(message.get("content"), list)
        for p, part in enumerate(message["content"])
        if part["type"] == "image_url"
        for link in [part["image_url"]]
    }


def _items(images: Sequence[Placed]) -> list[MediaItem]:
    return [MediaItem(image.key, image.num_tokens) for _, image in images]


def keyed(ids: list[int], images: Sequence[Placed], token_id: int) -> list[int]:
    return keyed_tokens(ids, _items(images), (token_id,))


class PromptImages:
    """One sequence's. It holds the features of an image only while that is being prefilled."""

    def __init__(self, vision: Vision, images: Sequence[Placed], keyed_prompt: list[int]) -> None:
        self._vision, self._images, self.keyed_prompt = vision, images, keyed_prompt
        self._places = _places(images)
        self._encoded: tuple[bytes, NDArray[np.float32]] | None = None

    def media(self, history: list[int]) -> tuple[list[MediaItem], tuple[int]]:
        """The items and the placeholder, for the cache."""
        # A reply that is resumed may hold the placeholder too, as a token like any other.
        strays = history[len(self.keyed_prompt) :].count(self._vision.token_id)
        return _items(self._images) + [MediaItem(b"", 1)] * strays, (self._vision.token_id,)

    def fill(self, chunk: Chunk) -> Chunk:
        start, end = chunk.start, chunk.start + len(chunk.tokens)
        features = []
        for placed in self._images:
            if (first := max(start, placed.start)) < (last := min(end, placed.end)):
                rows = self._features(placed.image)[first - placed.start : last - placed.start]
                features.append((first - start, rows))
        if end >= self._images[-1].end:
            self._encoded = None
        # From the token after the last image, all three axes count on together.
        positions, last_known = np.arange(start, end, dtype=np.int32), self._places.shape[1] - 1
        beyond = np.maximum(positions - last_known, 0)
        return chunk._replace(
            places=self._places[:, positions - beyond] + beyond, features=features
        )

    def _features(self, image: Image) -> NDArray[np.float32]:
        if self._encoded is None or self._encoded[0] != image.key:
            self._encoded = (image.key, self._vision.encode(image))
        return self._encoded[1]


def _places(images: Sequence[Placed]) -> NDArray[np.int32]:
    """M-RoPE's [time, row, column][token], up to the token after the last image.

    An image's tokens share one time, and what follows it resumes past its longer side.
    """
    places, done, offset = np.empty((3, images[-1].end + 1), np.int32), 0, 0
    for placed in images:
        image, origin = placed.image, offset + placed.start - done
        places[:, done : placed.start] = np.arange(offset, origin)
        grid = np.indices((1, image.rows, image.columns)).reshape(3, -1)
        places[:, placed.start : placed.end] = origin + grid
        done, offset = placed.end, origin + max(image.rows, image.columns)
    places[:, done] = offset
    return places
