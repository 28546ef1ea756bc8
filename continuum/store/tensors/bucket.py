"""Blobs in an S3-compatible bucket. Keys, region and endpoint are found as boto3 finds them."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from continuum.batches import batched
from continuum.concurrency import ForkSafe
from continuum.errors import StoreError
from continuum.extras import require

try:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
except ImportError:
    require("a bucket", "s3", "boto3", "botocore", kind=StoreError)
    raise

_PART_BYTES = 8 << 20
_DELETES_AT_ONCE = 1000
_REFUSALS = (400, 403, 413, 507)
"""Of a write: the bucket is there, but full or not ours to write to."""


class _Pipe(io.RawIOBase):
    """Chunks as a file, so that an upload holds one part at a time."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


class _Clients(ForkSafe):
    """A boto3 session takes a fifth of a second to read its models, and serves one thread."""

    def __init__(self) -> None:
        super().__init__(lock_rank=5)
        self._session: Any = None
        self._settings: dict[str, str] = {}

    def new(self, config: Config) -> Any:
        settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        with self.lock:
            if self._session is None or settings != self._settings:
                self._session, self._settings = boto3.Session(), settings
            try:
                return self._session.client("s3", config=config)
            except ValueError:
                raise ConnectionError("the endpoint is not a URL") from None


_clients = _Clients()


class Bucket(ForkSafe):
    def __init__(self, url: str, timeout_seconds: float) -> None:
        super().__init__(lock_rank=4)
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/"
        self._config = Config(
            connect_timeout=timeout_seconds,
            read_timeout=timeout_seconds,
            retries={"mode": "standard", "total_max_attempts": 2},
            tcp_keepalive=True,
            # Every layer has a checksum of ours, and many servers do not know Amazon's newer ones.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self._client: Any = None

    def after_fork(self) -> None:
        self._client = None  # its sockets are the parent's

    @contextmanager
    def _asking(self) -> Iterator[Any]:
        """Errors give only their kind: their words may quote keys, or an endpoint's password."""
        try:
            with self.lock:
                self._client = client = self._client or _clients.new(self._config)
            yield client
        except ClientError as error:
            raise ConnectionError(_code(error)) from None
        except BotoCoreError as error:
            self._client = None  # so that keys which arrive later are found
            raise ConnectionError(type(error).__name__) from None

    def _key(self, name: str) -> str:
        return f"{self._prefix}{name}.seg"

    def probe(self) -> None:
        with self._asking() as client:
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def create(self) -> None:
        """A prefix needs no making."""

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        # No threads: none can be started for the writes that follow the end of the main one.
        parts = TransferConfig(_PART_BYTES, multipart_chunksize=_PART_BYTES, use_threads=False)
        with self._asking() as client, io.BufferedReader(_Pipe(chunks)) as file:
            try:
                client.upload_fileobj(file, self._bucket, self._key(name), Config=parts)
            except ClientError as error:
                if error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _REFUSALS:
                    raise OSError(f"the bucket refused a write: {_code(error)}") from None
                raise

    def read(self, name: str, offset_bytes: int, size_bytes: int) -> bytes:
        span = f"bytes={offset_bytes}-{offset_bytes + size_bytes - 1}"
        with self._asking() as client:
            try:
                found = client.get_object(Bucket=self._bucket, Key=self._key(name), Range=span)
            except ClientError as error:
                if _code(error) in ("NoSuchKey", "InvalidRange"):
                    return b""
                raise
            return bytes(found["Body"].read())

    def delete(self, names: Collection[str]) -> None:
        keys = [{"Key": self._key(name)} for name in names]
        with self._asking() as client:
            for batch in batched(keys, _DELETES_AT_ONCE):
                for key in self._delete_together(client, batch):
                    client.delete_object(Bucket=self._bucket, Key=key["Key"])

    def _delete_together(self, client: Any, keys: list[dict[str, str]]) -> list[dict[str, str]]:
        """Returns those that are left: not every server deletes in bulk."""
        if len(keys) == 1:
            return keys
        try:
            done = client.delete_objects(
                Bucket=self._bucket, Delete={"Objects": keys, "Quiet": True}
            )
        except ClientError:
            return keys
        return list(done.get("Errors", ()))

    def names(self) -> set[str]:
        with self._asking() as client:
            listing = client.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self._bucket, Prefix=self._prefix, Delimiter="/")
            keys = [found["Key"] for page in pages for found in page.get("Contents", ())]
        return {key[len(self._prefix) : -len(".seg")] for key in keys if key.endswith(".seg")}
