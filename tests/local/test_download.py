"""What is fetched from the hub."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from continuum.backends.local.loading import find_source

PROCESSOR = "preprocessor_config.json"


@pytest.mark.parametrize("was_used_for_text", [False, True])
def test_a_vision_towers_processor_is_fetched_too(seeded, tmp_path, monkeypatch, was_used_for_text):
    published, fetches = Path(seeded("qwen3_5", images=True).removeprefix("hf:")), []

    def download(repo, revision, allow_patterns):
        fetches.append(repo)
        names = [path.name for path in published.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(published / name, tmp_path)
        return str(tmp_path)

    def cached(repo, name, revision):
        return str(tmp_path / name) if (tmp_path / name).exists() else None

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    if was_used_for_text:
        ignore = shutil.ignore_patterns(PROCESSOR)
        shutil.copytree(published, tmp_path, ignore=ignore, dirs_exist_ok=True)
        find_source("org/model", offline=True)
        assert fetches == []
    assert find_source("org/model").image_settings()["patch_size"] == 4
    fetches.clear()
    find_source("org/model")
    assert fetches == []
