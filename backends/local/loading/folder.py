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

_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
)
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")
"""Read only without tokenizer.json."""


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


def own_code(folder: Path) -> list[str]:
    """The classes of its own that a checkpoint asks `transformers` to import."""
    settings = [folder / "config.json", folder / "tokenizer_config.json"]
    maps = [read_json(path).get("auto_map") or {} for path in settings if path.exists()]
    named = [n for each in maps for n in (each.values() if isinstance(each, dict) else [each])]
    return [str(one) for n in named for one in (n if isinstance(n, list) else [n]) if one]


def check_causal(folder: Path, trusts_code: bool) -> None:
    """That `transformers` has a causal language model for it, or may use the checkpoint's own."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = read_json(folder / "config.json")
    if config.get("is_encoder_decoder"):
        raise InvalidRequest(f"{folder} is an encoder-decoder, not a causal language model")
    if (kind := str(config.get("model_type"))) in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return
    if not own_code(folder):
        raise InvalidRequest(
            f"{folder} has the model_type {kind!r}, which is no causal language model that "
            "transformers knows"
        )
    if not trusts_code:
        raise InvalidRequest(
            f"{folder} needs code of its own for the model_type {kind!r}; if you trust that code, "
            "use LocalBackend(trust_remote_code=True)"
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


def find_folder(
    name: str, offline: bool, *, needs_weights: bool = True, trusts_code: bool = False
) -> Path:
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
            if trusts_code:
                needed += [f"{each.partition('.')[0]}.py" for each in own_code(folder)]
            if all((folder / file).exists() for file in ("tokenizer_config.json", *needed)):
                return folder
        if offline:
            raise InvalidRequest(f"{name!r} has not been downloaded")
        # The small files first, so that an unsupported model costs no large download.
        small = [*_SETTINGS, *_VOCABULARIES, *(["*.py"] if trusts_code else [])]
        folder = Path(hub.snapshot_download(repo, revision=revision or None, allow_patterns=small))
        if needs_weights:
            check_supported(folder)
            check_causal(folder, trusts_code)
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

    def __init__(self, folder: Path, facts: Facts, trusts_code: bool = False) -> None:
        check_supported(folder)
        classes = own_code(folder) if trusts_code else []
        if foreign := next((each for each in classes if "--" in each), None):
            raise InvalidRequest(
                f"{folder} asks for {foreign}, code in another repository, which could change "
                "unnoticed; copy it into the folder"
            )
        self.runs_own_code = bool(classes)
        self.folder, self.weights = folder, weight_files(folder)
        for name in self.weights:
            if not (folder / name).is_file():
                raise InvalidRequest(f"{folder} lacks {name}; only safetensors weights are read")
        vocabularies = () if (folder / "tokenizer.json").exists() else _VOCABULARIES
        templates = sorted(folder.glob("additional_chat_templates/*.jinja"))
        paths = [
            *(folder / name for name in (*_SETTINGS, *vocabularies, *self.weights)),
            *templates,
            *(sorted(folder.glob("*.py")) if self.runs_own_code else ()),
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
    key = f"sha256 of {str(path)!a} {signature}"
    if known := facts.recall(key):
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
    facts.remember(key, content)
    return content
