"""Turns text into vectors."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from continuum.errors import BackendError, InvalidRequest
from continuum.extras import require
from continuum.keys import digest
from continuum.tiers.semantic.models import shared_model

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Vectors = NDArray[np.float32]

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class EmbeddingProvider(ABC):
    identity: str
    """Part of the key: vectors of different identities are never compared."""

    @abstractmethod
    def embed(self, texts: Sequence[str]) -> Vectors:
        """A unit vector for each text."""


def unit_vectors(values: Any, count: int) -> Vectors:
    """What an embedder returned for `count` texts, checked and scaled to length 1."""
    require("an embedder", "semantic", "numpy")
    import numpy as np

    vectors = np.asarray(values, dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != count:
        raise BackendError(
            "an embedder takes a list of texts and returns a vector for each; "
            f"for {count} it returned the shape {vectors.shape}"
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise BackendError("the embedder returned a vector that is zero or not finite")
    scaled: Vectors = vectors / lengths
    return scaled


def pooled(pieces: Sequence[Sequence[str]], encode: Callable[[list[str]], Any]) -> Vectors:
    """For each text, the mean of the vectors of its pieces, weighted by their lengths."""
    require("an embedder", "semantic", "numpy")
    import numpy as np

    flat = [piece for group in pieces for piece in group]
    weighted = unit_vectors(encode(flat), len(flat)) * [[len(piece) + 1] for piece in flat]
    starts = np.cumsum([0, *map(len, pieces[:-1])])
    return unit_vectors(np.add.reduceat(weighted, starts), len(pieces))


class SentenceTransformerEmbeddings(EmbeddingProvider):
    """A hub name or a folder. A text longer than the model's window is the mean of its pieces."""

    def __init__(self, model: str = DEFAULT_EMBEDDER, *, device: str | None = None) -> None:
        self._name, self._device = str(model), device

    @functools.cached_property
    def identity(self) -> str:  # type: ignore[override]
        """By the weights, so that a model updated under the same name is another embedder."""
        with shared_model("SentenceTransformer", self._name, self._device).using() as model:
            import torch
            from xxhash import xxh3_64

            state = xxh3_64()
            state.update(" ".join(type(module).__name__ for module in model).encode())
            for weight in model.parameters():
                state.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
        return f"sentence-transformers:{state.hexdigest()}"

    def embed(self, texts: Sequence[str]) -> Vectors:
        with shared_model("SentenceTransformer", self._name, self._device).using() as model:
            encode = functools.partial(model.encode, show_progress_bar=False)
            return pooled([_pieces(text, model) for text in texts], encode)


def _pieces(text: str, model: Any) -> list[str]:
    window = (model.max_seq_length or 2**31) - 8  # the markers, and a word cut at either end
    if len(text.encode()) <= window:
        return [text]
    tokens = model.tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    cuts = [start for start, _ in tokens["offset_mapping"][window::window]]
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


class CallableEmbeddings(EmbeddingProvider):
    """`fn(texts)` returns a vector for each text in a list.

    The identity is by default the function's name and code. That cannot tell which model the
    function calls, so give one if that may change.
    """

    def __init__(self, fn: Callable[[list[str]], Any], identity: str | None = None) -> None:
        if not callable(fn):
            raise InvalidRequest(
                f"an embedder must be an EmbeddingProvider or a function, not {fn!r:.80}"
            )
        self._fn = fn
        self.identity = identity or f"function:{digest(_outline(fn)).hex()[:16]}"

    def embed(self, texts: Sequence[str]) -> Vectors:
        return unit_vectors(self._fn(list(texts)), len(texts))


def _outline(value: Any, depth: int = 4) -> str:
    """What is the same about a callable in every process: names, code and plain settings."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    parts: Sequence[Any] = ()
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, CodeType):
        parts = (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *sorted(value.keywords.items()))
    elif hasattr(value, "__code__"):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = (value.__code__, value.__defaults__, getattr(value, "__self__", None), *cells)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return f"{name}({','.join(_outline(part, depth - 1) for part in parts if depth)})"


def as_provider(provider: Any) -> EmbeddingProvider:
    if not isinstance(provider, EmbeddingProvider):
        return CallableEmbeddings(provider)
    if "identity" not in dir(provider):
        raise InvalidRequest(f"the embedder {type(provider).__name__} has no identity")
    return provider
