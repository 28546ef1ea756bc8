"""A model in GGUF files. To name and identify it reads no header, and loads no numpy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from continuum.backends.local.loading.gguf.finding import find_files
from continuum.backends.local.loading.progress import with_progress
from continuum.backends.local.loading.source import ModelSource
from continuum.errors import InvalidRequest, advise
from continuum.protocols import Facts

if TYPE_CHECKING:
    from continuum.backends.local.loading.gguf.header import Header
    from continuum.backends.local.loading.gguf.tensors import Part


class Gguf(ModelSource):
    def __init__(self, paths: list[Path]) -> None:
        super().__init__(paths[0])
        self._paths, self._has_noted = paths, False
        self._facts: Facts | None = None

    @classmethod
    def find(cls, name: str, offline: bool, needs_weights: bool, trusts_code: bool) -> Self | None:
        paths = find_files(name, offline)
        return cls(paths) if paths else None

    def files(self) -> list[Path]:
        return self._paths

    def role(self, file: Path) -> str:
        return "gguf"  # a file that is renamed is the same model

    def config(self) -> Any:
        return self._converted[0]

    def tokenizer(self) -> Any:
        from continuum.backends.local.loading.gguf.tokenizer import read_tokenizer

        with self._naming_faults():
            return read_tokenizer(self._header)

    def eos_ids(self, *configs: Any) -> frozenset[int]:
        from continuum.backends.local.loading.gguf.tokenizer import eos_ids

        with self._naming_faults():
            return eos_ids(self._header)

    def weights(self) -> Mapping[str, Callable[[int | None], Any]]:
        parts = self._converted[1].items()
        return with_progress({name: (partial(self._read, p), p.size_bytes) for name, p in parts})

    def identify(self, facts: Facts) -> Self:
        self._facts = facts
        return super().identify(facts)

    @property
    def is_quantised(self) -> bool:
        return self._has_blocks

    @cached_property
    def _has_blocks(self) -> bool:
        """Remembered, since with `kv` or `quantize` even a stored reply's key depends on it."""
        key = f"quantised {self.fingerprint}"
        if not (known := self._facts and self._facts.recall(key)):
            known = str(any(info.is_quantised for info in self._header.tensors.values()))
            if self._facts:
                self._facts.remember(key, known)
        return known == "True"

    def _read(self, part: Part, index: int | None) -> Any:
        assert index is None  # stacks are given one by one
        if not self._has_noted:
            self._has_noted = True
            self._note_conversions()
        return part.read()

    def _note_conversions(self) -> None:
        from continuum.backends.local.kernels.quantised import TUNED_TYPES
        from continuum.backends.local.loading.gguf.tensors import CONVERTED_TYPE, FLOAT_TYPES

        used = {part.info.type for part in self._converted[1].values()}
        if others := used - {*TUNED_TYPES, *FLOAT_TYPES}:
            advise(
                f"{self.name} has weights in {', '.join(sorted(each.name for each in others))}; "
                f"they are converted to {CONVERTED_TYPE.name} at load, and take its memory. "
                "A Q4_K_M file of the same model would be held as it is"
            )

    @cached_property
    def _header(self) -> Header:
        from continuum.backends.local.loading.gguf.header import read_header

        return read_header(self._paths)

    @cached_property
    def _converted(self) -> tuple[Any, dict[str, Part]]:
        header = self._header  # a bad file is refused before torch is loaded
        from continuum.backends.local.loading.gguf.architectures import LAYOUTS

        with self._naming_faults():
            if (kind := header.get("general.type", str, "model")) != "model":
                raise InvalidRequest(f"{self.name} is of the type {kind!r:.40}, and no model")
            if (layout := LAYOUTS.get(header.architecture)) is None:
                raise InvalidRequest(
                    f"{self.name} has the architecture {header.architecture!r:.40}; "
                    f"those supported in GGUF are {', '.join(sorted(LAYOUTS))}"
                )
            return layout.convert(header)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        from continuum.backends.local.loading.gguf.header import Malformed

        try:
            yield
        except Malformed as error:
            raise InvalidRequest(f"{self.name} {error}") from error.__cause__
