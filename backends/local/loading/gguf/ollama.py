"""A model that Ollama has pulled or created, read where it lies."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from continuum.backends.local.loading.folder import read_json
from continuum.backends.local.loading.gguf.finding import check_magic
from continuum.backends.local.loading.gguf.source import Gguf
from continuum.calls import Message
from continuum.errors import InvalidRequest

PREFIX = "ollama:"
_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
"""The user's own, then that of the service on Linux."""
_INDEXES = ("manifests-v2", "manifests")
_OWN_HOST = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?")
_SETTINGS = ("system", "messages", "params")


class Ollama(Gguf):
    def __init__(self, name: str, manifest: Path) -> None:
        self._name, self._manifest = name, manifest
        self._layers = layers = _read_layers(manifest)
        if layers["adapter"]:
            raise InvalidRequest(f"{name} has an adapter; merge it into its base model first")
        if not layers["model"]:
            raise InvalidRequest(
                f"{name} has no GGUF file: it is a cloud model, or one that Ollama runs with MLX"
            )
        for blob in (blob for kind in ("model", *_SETTINGS) for blob in layers[kind]):
            if not blob.is_file():
                raise InvalidRequest(f"{name} lacks {blob}; pull it again")
        super().__init__([check_magic(blob) for blob in layers["model"]])

    @classmethod
    def find(cls, name: str, offline: bool, needs_weights: bool, trusts_code: bool) -> Self | None:
        if not name.startswith(PREFIX):
            return None
        given = os.environ.get("OLLAMA_MODELS")
        folders = [Path(folder).expanduser() for folder in ([given] if given else _FOLDERS)]
        manifests = _manifests(folders)
        if manifest := manifests.get(_short_name(name.removeprefix(PREFIX))):
            return cls(name, manifest)
        raise InvalidRequest(
            f"unknown model {name!r:.200}: `ollama pull` fetches it, and OLLAMA_MODELS names "
            f"Ollama's folder. In {' and '.join(map(str, folders))} there are "
            f"{', '.join(sorted(manifests)[:40]) or 'none'}"
        )

    @property
    def name(self) -> str:
        return self._name

    def files(self) -> list[Path]:
        folder, place = self._manifest.parents[4], Path(*self._manifest.parts[-4:])
        newer = folder / _INDEXES[0] / _OWN_HOST.sub(r"ollama.com/\2", place.as_posix())
        settings = (blob for kind in _SETTINGS for blob in self._layers[kind])
        return [*super().files(), *settings, self._manifest, newer]

    def eos_ids(self, *configs: Any) -> frozenset[int]:
        """Also each `PARAMETER stop` that is one marker."""
        from continuum.backends.local.loading.gguf.tokenizer import marker_ids

        stops = [read_json(blob).get("stop") for blob in self._layers["params"]]
        named = {stop for each in stops if isinstance(each, list) for stop in map(str, each)}
        ends = super().eos_ids()
        return ends.union(marker_ids(self._header, named).values())

    def prefaced(self, messages: Sequence[Message]) -> Sequence[Message]:
        """As in Ollama: the model's SYSTEM unless the caller has one, and its MESSAGE lines."""
        system, examples = self._preface
        if messages and messages[0]["role"] in ("system", "developer"):
            return [messages[0], *examples, *messages[1:]]
        return [*system, *examples, *messages]

    @cached_property
    def _preface(self) -> tuple[list[Message], list[Message]]:
        try:
            texts = [blob.read_bytes().decode() for blob in self._layers["system"]]
            examples = [
                {"role": str(message["role"]), "content": str(message["content"])}
                for blob in self._layers["messages"]
                for message in json.loads(blob.read_bytes()) or ()
            ]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InvalidRequest(
                f"the SYSTEM or MESSAGE of {self.name} cannot be read: {error!r:.200}"
            ) from error
        return [{"role": "system", "content": text} for text in texts if text], examples


def _short_name(name: str) -> str:
    """As `ollama list` shows it. Ollama ignores case."""
    name = _OWN_HOST.sub("", re.sub(r"^https?://", "", name.casefold())).removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _manifests(folders: list[Path]) -> dict[str, Path]:
    """Each lies at host/namespace/model/tag."""
    found: dict[str, Path] = {}
    for index in (folder / name for folder in folders for name in _INDEXES):
        try:
            paths = [path for path in sorted(index.glob("*/*/*/*")) if path.is_file()]
        except PermissionError:
            continue  # the service's folder, to a user outside its group
        for path in paths:
            found.setdefault(_short_name(f"{'/'.join(path.parts[-4:-1])}:{path.name}"), path)
    return found


def _read_layers(path: Path) -> dict[str, list[Path]]:
    """The blobs of each kind."""

    def blob(entry: dict[str, Any]) -> Path:
        if not re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", entry["digest"]):
            raise ValueError(f"{entry['digest']!r:.80} is no digest")
        return path.parents[4] / "blobs" / str(entry["digest"]).replace(":", "-")

    manifest, layers = read_json(path), defaultdict(list)
    try:
        if variants := manifest.get("manifests"):  # one for each of Ollama's engines
            blobs = (blob(each) for each in variants if each.get("format", "gguf") == "gguf")
            manifest = next((read_json(each) for each in blobs if each.is_file()), {})
        for layer in manifest.get("layers") or ():
            kind = layer["mediaType"].removeprefix("application/vnd.ollama.image.")
            layers[kind].append(blob(layer))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidRequest(f"{path} is not a manifest of Ollama's: {error!r:.200}") from error
    return layers
