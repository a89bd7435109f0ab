"""A job that meets in a file exchanges its messages in a folder beside that file."""

import contextlib
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from safe_dist._faults import tolerate
from safe_dist._model.messages import StoreAddress
from safe_dist._store.client import StoreGoneError, retried
from safe_dist._store.requests import as_bytes


class FolderClient:
    """torch's FileStore only ever grows, which a heartbeat would make it do by gigabytes."""

    def __init__(self, store_file: str) -> None:
        self._folder = Path(os.path.abspath(store_file) + ".safe_dist")
        self.address = StoreAddress(file=os.path.abspath(store_file))
        self._closed = False

    def _path(self, key: str) -> Path:
        if self._closed:
            raise StoreGoneError
        return self._folder / quote(key, safe="")

    def _write(self, path: Path, mode: str, value: str | bytes) -> None:
        while True:
            # The ranks of the previous `init` may be removing the folder.
            self._folder.mkdir(exist_ok=True)
            with tolerate("writing to the store", FileNotFoundError), path.open(mode) as file:
                file.write(as_bytes(value))
                return

    @retried
    def put(self, values: Mapping[str, str | bytes]) -> None:
        for key, value in values.items():
            if not value:  # A missing key reads as empty, and a large job puts many such.
                self._path(key).unlink(missing_ok=True)
                continue
            draft = self._path(f".{uuid.uuid4().hex}")
            self._write(draft, "wb", value)
            draft.replace(self._path(key))

    @retried
    def append(self, key: str, text: str | bytes) -> None:
        self._write(self._path(key), "ab", text)

    @retried
    def put_first(self, key: str, value: bytes) -> bytes:
        self._write(self._path(key), "ab", value.hex() + "\n")
        with self._path(key).open() as offers:
            return bytes.fromhex(offers.readline())

    @retried
    def count(self, key: str, more: int) -> int:
        self._write(self._path(key), "ab", b"." * more)
        return self._path(key).stat().st_size

    @retried
    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def read(self, keys: Sequence[str]) -> list[bytes]:
        return [self.peek(key) for key in keys]

    @retried
    def peek(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return b""

    def close(self) -> None:
        self._closed = True

    def remove(self, run: str) -> None:
        with tolerate("removing the store's files", OSError):
            if self.peek("call") == run.encode():
                self.delete("call")
            for path in self._folder.glob(f"{run}*"):
                path.unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Another rank was quicker.
                self._folder.rmdir()
