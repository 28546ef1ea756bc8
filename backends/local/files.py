"""Finds a checkpoint's files, and fingerprints them by content."""

from __future__ import annotations

import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from continuum.errors import BackendError, InvalidRequest
from continuum.keys import digest
from continuum.protocols import Facts

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text")

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "adapter_config.json",
    "model.safetensors.index.json",
)
_VOCABULARIES = ("vocab.json", "merges.txt", "tokenizer.model")  # read only without tokenizer.json


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise InvalidRequest(f"{path} does not hold a JSON object")
    return content


def check_supported(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise InvalidRequest(f"{folder} holds an adapter; merge it into its base model first")
    if not (folder / "config.json").exists():
        raise InvalidRequest(f"{folder} is not a model: it has no config.json")
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    for level in (config, text if isinstance(text, dict) else {}):
        if quantisation := level.get("quantization_config"):
            method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
            raise InvalidRequest(
                f"{folder} is a quantised checkpoint (quantization_config: {method}); "
                "only bf16, fp16 and fp32 weights are supported"
            )
    if config.get("model_type") not in FAMILIES:
        raise InvalidRequest(
            f"{folder} has the unsupported model_type {config.get('model_type')!r}; "
            f"supported are {', '.join(FAMILIES)}"
        )


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", *_VOCABULARIES))


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(Path(str(s)).name == s for s in shards.values()):
        raise InvalidRequest(f"{index} must map each weight to a file beside it")
    return sorted(set(shards.values()))


def find_folder(name: str, offline: bool, *, needs_weights: bool = True) -> Path:
    """A folder of that name, else the hub's cache, else a download."""
    folder = Path(name).expanduser()
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise InvalidRequest(f"unknown model: there is no folder {folder}")

    import huggingface_hub as hub

    repo, _, revision = name.partition("@")
    try:
        config = hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
        if isinstance(config, str):
            folder = Path(config).parent
            needed = weight_files(folder) if needs_weights else ["tokenizer.json"]
            if all((folder / file).exists() for file in ("tokenizer_config.json", *needed)):
                return folder
        if offline:
            raise InvalidRequest(f"{name!r} has not been downloaded")
        # The small files first, so that an unsupported model costs no large download.
        small = [*_SETTINGS, *_VOCABULARIES]
        folder = Path(hub.snapshot_download(repo, revision=revision or None, allow_patterns=small))
        if needs_weights:
            check_supported(folder)
            hub.snapshot_download(repo, revision=folder.name, allow_patterns=weight_files(folder))
    except InvalidRequest:
        raise
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise InvalidRequest(
            f"unknown model {name!r}: it is no folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}: {cause})"
        ) from error
    return folder


def _signature(path: str) -> tuple[int, ...] | None:
    """An edit may keep the size and put the old mtime back, but it cannot set the ctime."""
    try:
        status = os.stat(path)  # noqa: PTH116 (on every call, so it skips pathlib)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ModelFiles:
    """A checkpoint's folder as it was when it was fingerprinted."""

    def __init__(self, folder: Path, facts: Facts) -> None:
        check_supported(folder)
        self.folder, self.weights = folder, weight_files(folder)
        for name in self.weights:
            if not (folder / name).is_file():
                raise InvalidRequest(f"{folder} lacks {name}; only safetensors weights are read")
        vocabularies = () if (folder / "tokenizer.json").exists() else _VOCABULARIES
        templates = sorted(folder.glob("additional_chat_templates/*.jinja"))
        paths = [
            *(folder / name for name in (*_SETTINGS, *vocabularies, *self.weights)),
            *templates,
        ]
        self._signatures = {str(path): _signature(str(path)) for path in paths}
        present = [
            (Path(path), signature) for path, signature in self._signatures.items() if signature
        ]
        contents = (f"{p.name} {_content_digest(p, signature, facts)}" for p, signature in present)
        self.fingerprint = digest(*contents).hex()
        self.check_unchanged()

    def have_changed(self) -> bool:
        return any(_signature(path) != known for path, known in self._signatures.items())

    def check_unchanged(self) -> None:
        if self.have_changed():
            raise BackendError(f"the files in {self.folder} changed while they were being read")


def _content_digest(path: Path, signature: tuple[int, ...], facts: Facts) -> str:
    key = f"sha256 of {str(path)!a}"
    known_signature, _, known = (facts.recall(key) or "").rpartition(" ")
    if known_signature == str(signature):
        return known
    # A second edit within one tick of the file system's clock would leave the ctime as it is.
    changed_ns = signature[-1]
    tick_seconds = 0.02 if changed_ns % 10**9 else 2.0
    time.sleep(min(tick_seconds, max(0.0, changed_ns / 1e9 + tick_seconds - time.time())))
    try:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    facts.remember(key, f"{signature} {content}")
    return content
