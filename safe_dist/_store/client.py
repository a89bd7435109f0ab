"""Where the ranks leave messages for each other: the job's store, or a folder beside its file."""

import contextlib
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

from safe_dist._native import process

_PREFIX = "safe_dist/"


class StoreClient(Protocol):
    def put(self, values: Mapping[str, str | bytes]) -> None: ...
    def append(self, key: str, text: str) -> None: ...
    def append_and_read(self, key: str, data: bytes) -> bytes: ...
    def delete(self, key: str) -> None: ...

    def read(self, keys: Sequence[str]) -> list[bytes]:
        """The keys must exist: a store waits for one that does not."""

    def peek(self, key: str) -> bytes:
        """Empty if there is no such key."""


class TorchClient:
    def __init__(self, store: Any, descriptor: int | None = None) -> None:
        self._store = store
        self.descriptor = descriptor

    @property
    def _open(self) -> Any:
        # Asking a store that has gone makes torch print a page of C++ frames.
        if self.descriptor is not None and process.hung_up(self.descriptor):
            raise ConnectionError("the connection to the job's store was closed")
        return self._store

    def put(self, values: Mapping[str, str | bytes]) -> None:
        self._open.multi_set([_PREFIX + key for key in values], list(values.values()))

    def append(self, key: str, text: str) -> None:
        self._open.append(_PREFIX + key, text)

    def append_and_read(self, key: str, data: bytes) -> bytes:
        store, key = self._open, _PREFIX + key
        store.append(key, data)
        return bytes(store.multi_get([key])[0])

    def delete(self, key: str) -> None:
        self._open.delete_key(_PREFIX + key)

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._open.multi_get([_PREFIX + key for key in keys]))

    def peek(self, key: str) -> bytes:
        return bytes(self._open.get(_PREFIX + key)) if self._open.check([_PREFIX + key]) else b""


class FolderClient:
    """torch's FileStore only ever grows, which a heartbeat would make it do by gigabytes."""

    def __init__(self, store_file: str) -> None:
        self._folder = Path(os.path.abspath(store_file) + ".safe_dist")

    def _path(self, key: str) -> Path:
        return self._folder / quote(key, safe="")

    def _write(self, path: Path, mode: str, value: str | bytes) -> None:
        while True:
            # The ranks of the previous `init` may be removing the folder.
            self._folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError), path.open(mode) as file:
                file.write(value.encode() if isinstance(value, str) else value)
                return

    def put(self, values: Mapping[str, str | bytes]) -> None:
        for key, value in values.items():
            draft = self._path(f".{uuid.uuid4().hex}")
            self._write(draft, "wb", value)
            draft.replace(self._path(key))

    def append(self, key: str, text: str) -> None:
        self._write(self._path(key), "ab", text)

    def append_and_read(self, key: str, data: bytes) -> bytes:
        self._write(self._path(key), "ab", data)
        return self.peek(key)

    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return [self.peek(key) for key in keys]

    def peek(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return b""

    def remove(self, run: str) -> None:
        if self.peek("call") == run.encode():
            self.delete("call")
        for path in self._folder.glob(f"{run}*"):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()
