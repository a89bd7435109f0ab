"""A store client reads and writes the messages that the ranks leave for each other."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

from safe_dist._faults import swallow

_P = ParamSpec("_P")
_R = TypeVar("_R")
PREFIX = "safe_dist/"
_PAUSES = (0.02, 0.2)


class StoreGoneError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("safe-dist: the connection to the job's store was closed")


class StoreClient(Protocol):
    """Any thread may use a client. An append that had to be retried can land twice."""

    def put(self, values: Mapping[str, str | bytes]) -> None: ...
    def append(self, key: str, text: str | bytes) -> None: ...
    def delete(self, key: str) -> None: ...
    def close(self) -> None: ...

    def read(self, keys: Sequence[str]) -> list[bytes]:
        """The keys must exist: a store waits for one that does not."""

    def peek(self, key: str) -> bytes:
        """The value is empty if there is no such key."""


def retried(operation: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(operation)
    def attempt(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        for pause in _PAUSES:
            try:
                return operation(*args, **kwargs)
            except StoreGoneError:
                raise
            except (OSError, RuntimeError) as error:
                swallow(f"the store's {operation.__name__}", error)
            time.sleep(pause)
        return operation(*args, **kwargs)

    return attempt


def as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class TorchClient:
    """This client goes through any `torch.distributed.Store`."""

    def __init__(self, store: Any) -> None:
        self._store = store

    @property
    def _open(self) -> Any:
        if (store := self._store) is None:
            raise StoreGoneError
        return store

    @retried
    def put(self, values: Mapping[str, str | bytes]) -> None:
        self._open.multi_set([PREFIX + key for key in values], list(values.values()))

    @retried
    def append(self, key: str, text: str | bytes) -> None:
        self._open.append(PREFIX + key, text)

    @retried
    def delete(self, key: str) -> None:
        self._open.delete_key(PREFIX + key)

    @retried
    def read(self, keys: Sequence[str]) -> list[bytes]:
        return list(self._open.multi_get([PREFIX + key for key in keys]))

    @retried
    def peek(self, key: str) -> bytes:
        return bytes(self._open.get(PREFIX + key)) if self._open.check([PREFIX + key]) else b""

    def close(self) -> None:
        self._store = None
