"""The blobs of a store that several hosts share: in a folder or a bucket, which may be away."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from continuum.errors import StoreError
from continuum.store.db.locks import Lock
from continuum.store.db.outage import Outage, Unreachable
from continuum.store.tensors.blobs import FolderBlobs


class Place(Protocol):
    """Each method raises `ConnectionError` if the place cannot be reached."""

    def probe(self) -> None: ...

    def create(self) -> None: ...

    def write(self, name: str, chunks: Iterable[bytes]) -> None: ...

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        """Comes up short only if the blob is surely missing or cut."""

    def delete(self, names: Collection[str]) -> None: ...

    def names(self) -> set[str]:
        """Those of unfinished writes too."""


class SharedFolder:
    """Only `create` makes it. Else a host whose mount is missing would find every blob lost."""

    def __init__(self, folder: Path) -> None:
        self._files = FolderBlobs(folder)

    def probe(self) -> None:
        if not os.access(self._files.folder, os.R_OK | os.X_OK):
            raise ConnectionError(
                "the folder is not mounted, or is another user's; if it is lost for good, "
                "run `continuum check --fix`"
            )

    def create(self) -> None:
        self._files.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        self.probe()
        self._files.write(name, chunks)

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        try:
            with self._files.path(name).open("rb", buffering=0) as file:
                file.seek(offset_bytes)
                return file.read(size_bytes)
        except FileNotFoundError:
            self.probe()
            return b""
        except OSError as error:
            raise ConnectionError(error.strerror) from None

    def delete(self, names: Collection[str]) -> None:
        self.probe()
        for path in map(self._files.path, names):
            path.unlink(missing_ok=True)
            path.with_suffix(".tmp").unlink(missing_ok=True)

    def names(self) -> set[str]:
        self.probe()
        return {file.stem for file in self._files.orphans(())}


def open_place(location: str, timeout_seconds: float) -> Place:
    if not location.startswith("s3://"):
        return SharedFolder(Path(location))
    from continuum.store.tensors.bucket import Bucket

    return Bucket(location, timeout_seconds)


class SharedBlobs:
    """Until it is told its location, it is not available, and the store keeps no tensors."""

    run_bytes = 4 << 20

    def __init__(
        self, lock: Callable[[str], Lock], timeout_seconds: float, tolerates_outages: bool
    ) -> None:
        self._lock, self._timeout_seconds = lock, timeout_seconds
        self._tolerates = tolerates_outages
        self.location: str | None = None
        self._place: Place | None = None
        self._undeleted: deque[str] = deque(maxlen=100_000)
        self.outage = Outage("the store's tensors")

    def settle(self, location: str | None) -> None:
        if location != self.location:
            self.outage.close()
            meanwhile = "model state is neither stored nor loaded"
            self.outage = Outage(str(location), meanwhile, self._probe if self._tolerates else None)
            self.location, self._place = location, None

    def place(self) -> Place:
        """Opened at its first use, so that a memo hit does not import a cloud's SDK."""
        if self.location is None:
            raise StoreError("it has no place for tensors; name one with blobs")
        self._place = self._place or open_place(self.location, self._timeout_seconds)
        return self._place

    def _probe(self) -> None:
        place = self.place()
        place.probe()
        with suppress(OSError):
            self._delete_due(place)

    @contextmanager
    def _reaching(self) -> Iterator[Place]:
        self.outage.check()
        try:
            place = self.place()
        except StoreError as error:
            raise self.outage.begin(str(error)) from None
        try:
            yield place
        except ConnectionError as error:
            raise self.outage.begin(str(error)) from None

    @property
    def is_available(self) -> bool:
        with suppress(Unreachable):
            self.outage.check()
            return self.location is not None
        return False

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        (lock := self._lock(name)).try_acquire()  # no one else knows the name
        try:
            yield
        finally:
            lock.release()

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with self._reaching() as place:
            place.write(name, chunks)

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        with self._reaching() as place:
            return place.read(name, offset_bytes, size_bytes)

    def names(self) -> set[str]:
        with self._reaching() as place:
            return place.names()

    def delete(self, names: Iterable[str]) -> None:
        """What cannot be deleted now goes when the place is back, or else as an orphan."""
        self._undeleted.extend(names if self.location else ())
        if self._undeleted:
            with suppress(OSError, *[Unreachable] * self._tolerates), self._reaching() as place:
                self._delete_due(place)

    def _delete_due(self, place: Place) -> None:
        names = set[str]()
        with suppress(IndexError):
            while True:
                names.add(self._undeleted.popleft())
        try:
            place.delete(names)
        except ConnectionError:
            self._undeleted.extend(names)
            raise
