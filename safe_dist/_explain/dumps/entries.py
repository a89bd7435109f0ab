"""Validate the recorder's entries, and turn each into a `Call`.

A pickle can refer to one long list many times, so each list is parsed once, by its identity.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from safe_dist._explain.dumps.operations import Tensor, operation
from safe_dist._model.calls import Operation, Site
from safe_dist._model.sites import Raw, describe_site

SCHEDULED = "scheduled"
STARTED = "started"
COMPLETED = "completed"
RETIRED = "retired"
"""The backend released the call without recording success. gloo never records it."""

_T = TypeVar("_T")
_MAX_TEXT_CHARS = 400
_MAX_FRAMES = 256
_MAX_DIMENSIONS = 16
_MAX_TENSORS = 1024
_EMPTY_LIST: list[Any] = []
_NATIVE_SUFFIXES = ("??", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".so", ".S")
_STANDARD_LIBRARY = re.compile(r"(/lib(64)?/python3\.\d+t?/|\\Lib\\)(?!(site|dist)-packages)")


class Call(NamedTuple):
    """One entry of a dump."""

    group: str
    sequence: int
    """The number of collectives issued on the group, this call included if it is one."""
    operation: Operation
    site: Site
    started: float
    ended: float
    state: str
    timeout: float
    """In seconds, or 0 in a dump from torch 2.4."""
    on_device: bool
    serial: int
    """The entry's index in the dump. The messages of one batch share it."""
    batches: int
    """The number of messages, or batches of them, issued on the group."""


def _type_error(value: object, kind: str) -> TypeError:
    """Return the error for a value that is not of the expected kind."""
    # The repr of a nest of shared lists would never end.
    found = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
    return TypeError(f"{found} stands where {kind} should")


def as_text(value: object) -> str:
    """Return a string cut to a safe length, or raise `TypeError` for any other value."""
    if not isinstance(value, str):
        raise _type_error(value, "text")
    return value[:_MAX_TEXT_CHARS]


def as_whole_number(value: object) -> int:
    """Return a non-negative int, or raise `TypeError`. JSON tools may write one as a float."""
    if not (isinstance(value, (int, float)) and 0 <= value < 1 << 63 and value == int(value)):
        raise _type_error(value, "a whole number")
    return int(value)


def as_list(value: object) -> list[Any]:
    """Return a list as it is, or raise `TypeError` for any other value."""
    if not isinstance(value, list):
        raise _type_error(value, "a list")
    return value


def _tensors(sizes: object, dtypes: object) -> tuple[Tensor, ...]:
    """Pair an entry's lists of shapes and dtypes."""
    names = as_list(dtypes)
    return tuple(
        Tensor(
            tuple(map(as_whole_number, as_list(shape)[:_MAX_DIMENSIONS])),
            as_text(names[index]) if index < len(names) else "",
        )
        for index, shape in enumerate(as_list(sizes)[:_MAX_TENSORS])
    )


def _stack(frames: object) -> tuple[Raw, ...]:
    """Return an entry's frames, without those of C++ and of the job's standard library."""
    raws = (
        Raw(as_text(frame["filename"]), as_whole_number(frame["line"]), as_text(frame["name"]))
        for frame in as_list(frames)[:_MAX_FRAMES]
    )
    return tuple(
        raw
        for raw in raws
        if raw.line
        and not (raw.file.endswith(_NATIVE_SUFFIXES) or _STANDARD_LIBRARY.search(raw.file))
    )


def _site(stack: tuple[Raw, ...], on_autograd_thread: bool) -> Site:
    """Return the call site of a stack, noting whether it lies in a backward pass."""
    in_backward = any(raw.function == "backward" and "autograd" in raw.file for raw in stack)
    return describe_site(stack, backward=on_autograd_thread or in_backward)


class EntryReader:
    """Parses the entries of one dump. It caches by `id`, so the dump's data must outlive it."""

    def __init__(self) -> None:
        self._by_identity: dict[tuple[object, ...], Any] = {}
        self._sites: dict[tuple[tuple[Raw, ...], bool], Site] = {}
        self._operations: dict[Operation, Operation] = {}

    def _cached(self, read: Callable[..., _T], *values: object) -> _T:
        """Return `read(*values)`, cached by the values' identities."""
        key = (read, *map(id, values))
        if key not in self._by_identity:
            self._by_identity[key] = read(*values)
        result: _T = self._by_identity[key]
        return result

    def _operation(self, title: object, *sizes_and_types: object) -> Operation:
        """Return an entry's operation, shared with equal ones to save memory."""
        inputs = self._cached(_tensors, *sizes_and_types[:2])
        outputs = self._cached(_tensors, *sizes_and_types[2:])
        found = operation(as_text(title), inputs, outputs)
        return self._operations.setdefault(found, found)

    def _site(self, frames: object, on_autograd_thread: bool) -> Site:
        """Return an entry's call site, shared with equal ones to save memory."""
        key = _stack(frames), on_autograd_thread
        if key not in self._sites:
            self._sites[key] = _site(*key)
        return self._sites[key]

    def read(self, entry: dict[str, Any], serial: int) -> Call:
        """Turn one entry into a `Call`."""
        title = entry["profiling_name"]
        tensors = ("input_sizes", "input_dtypes", "output_sizes", "output_dtypes")
        thread = as_text(entry.get("thread_name", ""))
        started = as_whole_number(entry["time_created_ns"]) / 1e9
        state = as_text(entry["state"])
        if state != COMPLETED and entry.get("retired"):
            state = RETIRED
        ended = as_whole_number(entry.get("time_discovered_completed_ns") or 0) / 1e9
        return Call(
            group=as_text(as_list(entry["process_group"])[0]),
            sequence=as_whole_number(entry["collective_seq_id"]),
            operation=self._cached(
                self._operation, title, *(entry.get(k, _EMPTY_LIST) for k in tensors)
            ),
            site=self._cached(
                self._site, entry.get("frames", _EMPTY_LIST), thread.startswith("pt_autograd")
            ),
            started=started,
            ended=max(started, ended) if state in (COMPLETED, RETIRED) else 0.0,
            state=state,
            timeout=as_whole_number(entry.get("timeout_ms", 0)) / 1e3,
            on_device=not as_text(title).startswith("gloo"),
            serial=serial,
            batches=as_whole_number(entry.get("p2p_seq_id", 0)),
        )
