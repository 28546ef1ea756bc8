"""A checkpoint as `transformers` saves it, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from continuum.backends.local.loading.hub import asking_hub
from continuum.backends.local.loading.progress import Reader, with_progress
from continuum.backends.local.loading.source import ModelSource
from continuum.errors import InvalidRequest, describe

_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    *_PROCESSORS,
    "adapter_config.json",
    "model.safetensors.index.json",
)
_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")
"""Read only without tokenizer.json."""
_QUANTISATIONS = ("mxfp4", "fp8")
_WITHOUT_CAUSAL_CLASS = ("mistral3",)
"""Multimodal layouts that `transformers` loads only whole."""
_GGUF_HINT = " (for GGUF files, add the quantisation, as in hf:org/repo:Q4_K_M)"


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
        raise InvalidRequest(
            f"{folder} holds an adapter; name it with its base, as hf:BASE+ADAPTER"
        )
    if not (folder / "config.json").exists():
        raise InvalidRequest(f"{folder} is not a model: it has no config.json{_GGUF_HINT}")
    if (settings := quantisation(folder)) and settings["quant_method"] not in _QUANTISATIONS:
        raise InvalidRequest(
            f"{folder} is a quantised checkpoint (quantization_config: "
            f"{settings['quant_method']}); only bf16, fp16, fp32, fp8 and mxfp4 are supported"
        )


def quantisation(folder: Path) -> dict[str, Any]:
    """Its `quantization_config`, which then has a "quant_method"; empty if there is none."""
    config = read_json(folder / "config.json")
    text = config.get("text_config")
    for level in (config, text if isinstance(text, dict) else {}):
        if settings := level.get("quantization_config"):
            return {"quant_method": None} | (settings if isinstance(settings, dict) else {})
    return {}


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
    kind = str(config.get("model_type"))
    if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or kind in _WITHOUT_CAUSAL_CLASS:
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


def weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(Path(str(s)).name == s for s in shards.values()):
        raise InvalidRequest(f"{index} must map each weight to a file beside it")
    return sorted(set(shards.values()))


def _fetch_processor(repo: str, folder: Path) -> None:
    """Whoever has loaded a model with a vision tower for text alone has not downloaded this."""
    import huggingface_hub as hub

    is_there = any((folder / name).exists() for name in _PROCESSORS)
    if not is_there and "vision_config" in read_json(folder / "config.json"):
        with suppress(Exception):  # the hub's errors have no common base; text still works
            hub.snapshot_download(repo, revision=folder.name, allow_patterns=list(_PROCESSORS))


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
    with asking_hub("model", name, "folder"):
        config = hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
        if isinstance(config, str):
            folder = Path(config).parent
            needed = weight_files(folder) if needs_weights else ["tokenizer.json"]
            if trusts_code:
                needed += [f"{each.partition('.')[0]}.py" for each in own_code(folder)]
            if all((folder / file).exists() for file in ("tokenizer_config.json", *needed)):
                if needs_weights and not offline:
                    _fetch_processor(repo, folder)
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
    return folder


def open_safetensors(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise InvalidRequest(f"{path} is not a readable safetensors file: {error}") from error


def _read_tensor(
    path: Path, name: str, index: int | None, dtypes: tuple[str, ...] = ("BF16", "F16", "F32")
) -> Any:
    # Opened anew each time, so that the file's pages are not held beside the packed copy.
    with open_safetensors(path) as file:
        part = file.get_slice(name)
        if index is not None and index >= (part.get_shape() or [0])[0]:
            raise InvalidRequest(f"{name} in {path} has fewer parts than config.json says")
        tensor = file.get_tensor(name) if index is None else part[index]
        if part.get_dtype() not in dtypes:
            raise InvalidRequest(
                f"{name} in {path} is {tensor.dtype}; quantised weights like it are not supported"
            )
    return tensor


class Folder(ModelSource):
    @classmethod
    def find(cls, name: str, offline: bool, needs_weights: bool, trusts_code: bool) -> Self:
        self = cls(find_folder(name, offline, needs_weights=needs_weights, trusts_code=trusts_code))
        if needs_weights:
            check_supported(self.path)
        classes = own_code(self.path) if trusts_code else []
        if foreign := next((each for each in classes if "--" in each), None):
            raise InvalidRequest(
                f"{self.path} asks for {foreign}, code in another repository, which could change "
                "unnoticed; copy it into the folder"
            )
        self.runs_own_code = bool(classes)
        return self

    def files(self) -> list[Path]:
        folder, weights = self.path, weight_files(self.path)
        for name in weights:
            if not (folder / name).is_file():
                raise InvalidRequest(
                    f"{folder} lacks {name}; only safetensors weights are read{_GGUF_HINT}"
                )
        vocabularies = () if (folder / "tokenizer.json").exists() else _VOCABULARIES
        return [
            *(folder / name for name in (*_SETTINGS, *vocabularies, *weights)),
            *sorted(folder.glob("additional_chat_templates/*.jinja")),
            *(sorted(folder.glob("*.py")) if self.runs_own_code else ()),
        ]

    def model_type(self) -> str:
        return str(read_json(self.path / "config.json").get("model_type"))

    def config(self) -> Any:
        return self._load("AutoConfig", f"{self.path / 'config.json'} is not valid")

    def tokenizer(self) -> Any:
        if not any((self.path / name).exists() for name in ("tokenizer.json", *_VOCABULARIES)):
            return None
        return self._load("AutoTokenizer", f"the tokenizer in {self.path} cannot be loaded")

    def transformers_loader(self) -> Callable[..., Any]:
        check_causal(self.path, self.runs_own_code)
        if settings := quantisation(self.path):
            raise InvalidRequest(
                f"{self.path} is a quantised checkpoint (quantization_config: "
                f"{settings['quant_method']}), which only a family on the kernels can run"
            )
        failure = f"transformers cannot load {self.path}"
        task = "ImageTextToText" if self.model_type() in _WITHOUT_CAUSAL_CLASS else "CausalLM"
        return partial(
            self._load, f"AutoModelFor{task}", failure, use_safetensors=True, local_files_only=True
        )

    def _load(self, auto_class: str, failure: str, **options: Any) -> Any:
        import transformers

        try:
            load = getattr(transformers, auto_class).from_pretrained
            return load(self.path, trust_remote_code=self.runs_own_code, **options)
        except Exception as error:
            raise InvalidRequest(f"{failure}: {describe(error)}") from error

    def weights(self) -> Mapping[str, Callable[[int | None], Any]]:
        readers: dict[str, tuple[Reader, int]] = {}
        for path in (self.path / name for name in weight_files(self.path)):
            with open_safetensors(path) as file:
                for name in file.keys():  # noqa: SIM118
                    part = file.get_slice(name)
                    size_bytes = math.prod(part.get_shape()) * (
                        4 if part.get_dtype() == "F32" else 2
                    )
                    readers[name] = partial(_read_tensor, path, name), size_bytes
        if settings := quantisation(self.path):
            from continuum.backends.local.loading.scaled import with_scales

            readers = with_scales(readers, settings)
        return with_progress(readers)

    @property
    def is_quantised(self) -> bool:
        return quantisation(self.path).get("quant_method") == "mxfp4"

    def eos_ids(self, *configs: Any) -> frozenset[int]:
        path = self.path / "generation_config.json"
        generation = SimpleNamespace(**read_json(path)) if path.exists() else None
        return super().eos_ids(*configs, generation)

    def image_settings(self) -> dict[str, Any]:
        whole, own = self.path / "processor_config.json", self.path / "preprocessor_config.json"
        settings = read_json(whole).get("image_processor") if whole.exists() else None
        if not settings and not own.exists():
            raise InvalidRequest(f"cannot be read, since {self.path} lacks {own.name}")
        return settings or read_json(own)
