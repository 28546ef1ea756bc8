"""`base+adapter`: a PEFT adapter's files beside those of its base model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from continuum.backends.local.loading.folder import Folder, read_json
from continuum.backends.local.loading.hub import asking_hub
from continuum.backends.local.loading.precision import Precision
from continuum.backends.local.loading.source import ModelSource
from continuum.calls import Message
from continuum.errors import InvalidRequest
from continuum.keys import digest
from continuum.protocols import Facts

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TOKENIZER = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "arrow_config"),
    *("alora_invocation_tokens", "layer_replication", "kasa_config"),
)
_SAME_BASE_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other values of `init_lora_weights` train against a changed base."""


def split_name(name: str) -> tuple[str, str] | None:
    """The base's name and the adapter's. A path may have a plus sign of its own."""
    places = [at for at, letter in enumerate(name) if letter == "+" and 0 < at < len(name) - 1]
    paths = (name, name.rpartition(":")[0])
    for at in places:
        if os.path.isfile(Path(name[at + 1 :], CONFIG).expanduser()):  # noqa: PTH113
            return name[:at], name[at + 1 :]
    if not places or any("+" in p and os.path.exists(os.path.expanduser(p)) for p in paths):  # noqa: PTH110, PTH111
        return None
    return name[: places[-1]], name[places[-1] + 1 :]


def _find_folder(name: str, offline: bool) -> Path:
    if os.path.isdir(folder := Path(name).expanduser()):  # noqa: PTH112
        return folder.resolve()
    if name.startswith(("/", ".", "~")):
        raise InvalidRequest(f"unknown adapter: there is no folder {folder}")

    import huggingface_hub as hub

    repo, _, revision = name.partition("@")
    with asking_hub("adapter", name, "folder"):
        cached = hub.try_to_load_from_cache(repo, WEIGHTS, revision=revision or None)
        if isinstance(cached, str):
            return Path(cached).parent
        files = [CONFIG, WEIGHTS, *_TOKENIZER]
        return Path(
            hub.snapshot_download(
                repo, revision=revision or None, allow_patterns=files, local_files_only=offline
            )
        )


def _read_settings(folder: Path) -> dict[str, Any]:
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise InvalidRequest(f"{folder} is not a PEFT adapter in safetensors: it has no {file}")
    settings = read_json(folder / CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise InvalidRequest(f"{folder} is an adapter of the type {kind!r:.80}, not 'LORA'")
    unknown = [each for each in _VARIANTS if settings.get(each)]
    if settings.get("init_lora_weights", True) not in _SAME_BASE_STARTS:
        unknown.append("init_lora_weights")
    if unknown:
        raise InvalidRequest(
            f"{folder} sets {unknown[0]}, and only plain LoRA is computed; merge it into its base"
        )
    return settings


class Adapted(ModelSource):
    """Its own files are the adapter's; all else is the base's."""

    def __init__(self, base: ModelSource, folder: Path) -> None:
        super().__init__(folder)
        self.base, self.settings = base, _read_settings(folder)

    @classmethod
    def find(cls, name: str, offline: bool, needs_weights: bool, trusts_code: bool) -> Self | None:
        from continuum.backends.local.loading import find_source

        if not (names := split_name(name)):
            return None
        folder = _find_folder(names[1], offline)
        _read_settings(folder)  # before the base is downloaded
        base = find_source(names[0], offline, needs_weights=needs_weights, trusts_code=trusts_code)
        if isinstance(base, Adapted):
            raise InvalidRequest(f"{name!r:.300} names two adapters; a model takes one")
        return cls(base, folder)

    def files(self) -> list[Path]:
        return [self.path / name for name in (CONFIG, WEIGHTS, *_TOKENIZER)]

    def identify(self, facts: Facts) -> Self:
        self.base.identify(facts)
        return super().identify(facts)

    def held_at(self, precision: Precision) -> Self:
        self.fingerprint = digest(self.base.held_at(precision).fingerprint, self.fingerprint).hex()
        return self

    def has_changed(self) -> bool:
        return super().has_changed() or self.base.has_changed()

    def config(self) -> Any:
        return self.base.config()

    def tokenizer(self) -> Any:
        """The adapter's, if it has one: training may have given it a template."""
        has_own = (self.path / "tokenizer.json").exists()
        return (Folder(self.path) if has_own else self.base).tokenizer()

    def prefaced(self, messages: Sequence[Message]) -> Sequence[Message]:
        return self.base.prefaced(messages)

    def weights(self) -> Mapping[str, Callable[[int | None], Any]]:
        self.refuse()

    def transformers_loader(self) -> Callable[..., Any]:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise InvalidRequest(
            f"the adapter {self.path} needs a family on the kernels, in one process; "
            "merge it into its base"
        )
