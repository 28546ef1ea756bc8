"""One numbering of draws for all the processes of a run, so that five workers get five samples."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from continuum.pipeline.draws import DrawNumbers

VARIABLE = "CONTINUUM_DRAWS"
"""Names the folder of the numbering that a new process joins."""


class SharedDraws(DrawNumbers):
    """A number is taken by creating a file, which only one process can do."""

    def __init__(self, folder: str | None, is_run: bool) -> None:
        """With no folder, it begins a numbering. A long-lived server's calls are no one run."""
        super().__init__()
        self._inherited, self._is_run, self._owner = folder, is_run, 0
        self._use(folder)

    def _use(self, folder: str | None) -> None:
        if folder is None:
            self._owner = os.getpid()
            folder = str(Path(tempfile.gettempdir(), f"continuum-{os.urandom(6).hex()}"))
        self._folder = Path(folder)
        self.run = self._folder.name.rpartition("-")[2] if self._is_run else ""
        os.environ[VARIABLE] = folder

    def take(self, request_key: bytes) -> int:
        while True:
            number = super().take(request_key)
            try:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                self._file(request_key, number).touch(exist_ok=False)
            except FileExistsError:
                if self._folder.is_dir():
                    continue
            except OSError:
                pass  # each process then counts by itself
            return number

    def give_back(self, request_key: bytes, number: int) -> None:
        with suppress(OSError):
            self._file(request_key, number).unlink()
        super().give_back(request_key, number)

    def _file(self, request_key: bytes, number: int) -> Path:
        return self._folder / f"{request_key.hex()}-{number}"

    def rewind(self) -> None:
        """Processes that are running keep the numbering that they have."""
        with self.lock:
            self._remove()
            self._use(None)
            super().rewind()

    def _remove(self) -> None:
        if self._owner == os.getpid():
            shutil.rmtree(self._folder, ignore_errors=True)

    def close(self) -> None:
        self._remove()
        if os.environ.get(VARIABLE) == str(self._folder):
            del os.environ[VARIABLE]
            if self._inherited:
                os.environ[VARIABLE] = self._inherited
