"""What the engine asks of a checkpoint, in whatever format, and its fingerprint by content."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from continuum.backends.local.loading.hashing import Signature, content_digest, signature
from continuum.backends.local.loading.precision import Precision
from continuum.calls import Message
from continuum.errors import BackendError, InvalidRequest
from continuum.keys import digest
from continuum.protocols import Facts


class ModelSource(ABC):
    """Configs, tokenizers and weights' names are those of `transformers`; a source converts.

    `find`, `files` and `identify` must load no torch: a stored reply is served with these alone.
    """

    runs_own_code = False
    precision = Precision()
    chat_template: str | None = None
    """The user's, in place of the tokenizer's own."""

    def __init__(self, path: Path) -> None:
        self.path, self.fingerprint = path, ""
        self._signatures: dict[str, Signature | None] = {}

    @classmethod
    @abstractmethod
    def find(cls, name: str, offline: bool, needs_weights: bool, trusts_code: bool) -> Self | None:
        """None if the name is not of this kind."""

    @abstractmethod
    def files(self) -> list[Path]:
        """All whose content could change a reply, also those that would if they appeared."""

    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def tokenizer(self) -> Any:
        """With its chat template. None for a model that takes only token ids."""

    @abstractmethod
    def weights(self) -> Mapping[str, Callable[[int | None], Any]]:
        """By name, what reads a tensor; given an index, only that one of a stack."""

    @property
    def name(self) -> str:
        """For messages."""
        return str(self.path)

    def role(self, file: Path) -> str:
        """What the fingerprint has of a file beside its content."""
        return file.name

    def prefaced(self, messages: Sequence[Message]) -> Sequence[Message]:
        """With any that the model puts before the caller's."""
        return messages

    @property
    def is_quantised(self) -> bool:
        return False

    def model_type(self) -> str:
        return str(self.config().model_type)

    def eos_ids(self, *configs: Any) -> frozenset[int]:
        given = (getattr(config, "eos_token_id", None) for config in configs)
        return frozenset(
            i for ids in given if ids is not None for i in (ids if isinstance(ids, list) else [ids])
        )

    def image_settings(self) -> dict[str, Any]:
        raise InvalidRequest(f"cannot be read, since {self.path} has no image processor")

    def transformers_loader(self) -> Callable[..., Any]:
        """`from_pretrained` for a model that no family computes, if `transformers` can run it."""
        raise InvalidRequest(f"{self.path} has the unknown model_type {self.model_type()!r}")

    def identify(self, facts: Facts) -> Self:
        """Sets the fingerprint, by the files as they are now."""
        self._signatures = {str(path): signature(str(path)) for path in self.files()}
        present = [(Path(path), known) for path, known in self._signatures.items() if known]
        contents = (f"{self.role(p)} {content_digest(p, state, facts)}" for p, state in present)
        self.fingerprint = digest(*contents).hex()
        self.check_unchanged()
        return self

    def held_at(self, precision: Precision) -> Self:
        """After `identify`. Another precision gives other replies, and so another fingerprint."""
        if precision != Precision():  # else the files need not be opened
            self.precision = precision.changes(self.is_quantised)
        if self.precision != Precision():
            held = f"weights {self.precision.quantize} kv {self.precision.kv}"
            self.fingerprint = digest(self.fingerprint, held).hex()
        return self

    @property
    def kv_type(self) -> str:
        return self.precision.kv or self.precision.default_kv(self.is_quantised)

    def has_changed(self) -> bool:
        return any(signature(path) != known for path, known in self._signatures.items())

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise BackendError(f"the files in {self.path} changed while they were being read")
