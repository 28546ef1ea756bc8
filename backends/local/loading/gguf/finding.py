"""From a name to GGUF files: a path, a folder or a hub repository with a quantisation's tag."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from continuum.backends.local.loading.hub import asking_hub
from continuum.errors import InvalidRequest

_SPLIT = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_REPOSITORY = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@([^:]+))?[:/]([^:]+)")
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)
"""Files that lie beside a model and are none."""


def find_files(name: str, offline: bool) -> list[Path]:
    """The parts in order; none if the name does not stand for GGUF."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    folder, _, tag = str(path).rpartition(":")
    # Not Path.is_file and is_dir, which raise for a name that is too long.
    if os.path.isfile(path):  # noqa: PTH113
        return _parts_beside(path.absolute())
    if os.path.isdir(path):  # noqa: PTH112
        is_gguf = any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
        return _in_folder(path, "") if is_gguf else []
    if os.path.isdir(folder):  # noqa: PTH112
        return _in_folder(Path(folder), tag)
    is_file_name, match = name.lower().endswith(".gguf"), _REPOSITORY.fullmatch(name)
    # A relative path with a slip in it is not sent to the hub.
    if match and (":" in name or (is_file_name and not os.path.isdir(path.parts[0]))):  # noqa: PTH112
        return _on_hub(*match.groups(), offline=offline)
    if is_file_name:
        raise InvalidRequest(f"unknown model: there is no file {path}")
    return []


def _part_names(name: str) -> list[str]:
    if not (match := _SPLIT.search(name)) or not int(match[2]):
        return [name]
    return [_SPLIT.sub(rf"-{n + 1:05}-of-\2", name) for n in range(int(match[2]))]


def check_magic(path: Path) -> Path:
    """So that a wrong file is refused before all of it is hashed."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InvalidRequest(f"{path} cannot be read: {error}") from error
    if start.startswith(b"version https://git-lfs"):
        raise InvalidRequest(f"{path} is a pointer of Git LFS; `git lfs pull` fetches the file")
    if not start.startswith(b"GGUF"):
        raise InvalidRequest(f"{path} is not a GGUF file, nor a folder with a config.json")
    return path


def _parts_beside(path: Path) -> list[Path]:
    parts = [path.with_name(name) for name in _part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise InvalidRequest(f"{path} is a part of a model, and {missing.name} is missing")
    return [check_magic(part) for part in parts]


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each."""
    files = (PurePosixPath(name) for name in names if name.lower().endswith(".gguf"))
    return sorted({_part_names(str(f))[0] for f in files if not _COMPANION.search(f.name)})


def _tagged(models: list[str], tag: str) -> list[str]:
    """Q4_K is not Q4_K_M, nor F16 BF16. A name that ends in the tag wins, then the shortest."""
    if not tag or tag in models:
        return [tag] if tag else models
    word = rf"(?:^|[-._/]){re.escape(tag)}"
    for pattern in (rf"{word}(?:\.gguf)?$", rf"{word}[-./]"):
        if found := [m for m in models if re.search(pattern, _SPLIT.sub("", m), re.IGNORECASE)]:
            plain = [m for m in found if not re.search(rf"UD-{re.escape(tag)}", m, re.IGNORECASE)]
            return plain or found
    return []


def _choose(names: Iterable[str], tag: str, place: str) -> str:
    models = _models(names)
    if len(found := _tagged(models, tag)) == 1:
        return found[0]
    wanted = f"GGUF file for {tag!r}" if tag else "GGUF file"
    listed = ", ".join((found or models)[:40]) or "none"
    raise InvalidRequest(
        f"{place} has {'more than one' if found else 'no'} {wanted}; after the colon, give a "
        f"quantisation or a file's name. It has {listed}"
    )


def _listing(folder: Path) -> list[str]:
    files = (*folder.glob("*.gguf"), *folder.glob("*/*.gguf"))
    return [file.relative_to(folder).as_posix() for file in files]


def _in_folder(folder: Path, tag: str) -> list[Path]:
    return _parts_beside(folder.absolute() / _choose(_listing(folder), tag, str(folder)))


def _on_hub(repo: str, revision: str | None, tag: str, *, offline: bool) -> list[Path]:
    """The hub's cache, else a download of that one model's files."""
    import huggingface_hub as hub

    with asking_hub("model", f"{repo}:{tag}", "file"):
        if cached := _cached(repo, revision, tag):
            return _parts_beside(cached)
        if offline:
            raise InvalidRequest(f"'{repo}:{tag}' has not been downloaded")
        api = hub.HfApi()
        chosen = _choose(api.list_repo_files(repo, revision=revision), tag, repo)
        paths = [api.hf_hub_download(repo, name, revision=revision) for name in _part_names(chosen)]
    return _parts_beside(Path(paths[0]))


def _cached(repo: str, revision: str | None, tag: str) -> Path | None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    reference = folder / "refs" / (revision or "main")
    snapshot = (
        folder / "snapshots" / (reference.read_text() if reference.is_file() else revision or "-")
    )
    found = _tagged(_models(_listing(snapshot)), tag)
    if len(found) == 1 and all((snapshot / name).is_file() for name in _part_names(found[0])):
        return snapshot / found[0]
    return None
