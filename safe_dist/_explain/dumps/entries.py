"""This module checks the recorder's entries, and turns each into a call.

A pickle can name one long list many times over, so each list is read once, by its identity.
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
"""The backend let go of the call, and did not record whether it had succeeded. gloo never does."""

_T = TypeVar("_T")
_LONGEST_TEXT = 400
_MOST_FRAMES = 256
_MOST_DIMENSIONS = 16
_MOST_TENSORS = 1024
_NONE: list[Any] = []
_NATIVE = ("??", ".c", ".cc", ".cpp", ".cu", ".h", ".hpp", ".so", ".S")
_STANDARD_LIBRARY = re.compile(r"(/lib(64)?/python3\.\d+t?/|\\Lib\\)(?!(site|dist)-packages)")


class Call(NamedTuple):
    group: str
    sequence: int
    """So many collectives were issued on the group, this call included if it is one."""
    operation: Operation
    site: Site
    started: float
    ended: float
    state: str
    timeout: float
    """This is 0 where torch 2.4 wrote the dump."""
    on_device: bool
    serial: int
    """The messages of one batch share this number."""
    batches: int
    """So many messages, or batches of them, were issued on the group."""


def _unexpected(value: object, kind: str) -> TypeError:
    # The repr of a nest of shared lists would never end.
    found = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:40]
    return TypeError(f"{found} stands where {kind} should")


def text(value: object) -> str:
    if not isinstance(value, str):
        raise _unexpected(value, "text")
    return value[:_LONGEST_TEXT]


def whole_number(value: object) -> int:
    """A JSON tool may have rewritten the number as a float."""
    if not (isinstance(value, (int, float)) and 0 <= value < 1 << 63 and value == int(value)):
        raise _unexpected(value, "a whole number")
    return int(value)


def listed(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise _unexpected(value, "a list")
    return value


def _tensors(sizes: object, dtypes: object) -> tuple[Tensor, ...]:
    names = listed(dtypes)
    return tuple(
        Tensor(
            tuple(map(whole_number, listed(shape)[:_MOST_DIMENSIONS])),
            text(names[index]) if index < len(names) else "",
        )
        for index, shape in enumerate(listed(sizes)[:_MOST_TENSORS])
    )


def _stack(frames: object) -> tuple[Raw, ...]:
    """This leaves out C++ frames, and those of the job's Python, which may lie elsewhere."""
    raws = (
        Raw(text(frame["filename"]), whole_number(frame["line"]), text(frame["name"]))
        for frame in listed(frames)[:_MOST_FRAMES]
    )
    return tuple(
        raw
        for raw in raws
        if raw.line and not (raw.file.endswith(_NATIVE) or _STANDARD_LIBRARY.search(raw.file))
    )


def _site(stack: tuple[Raw, ...], on_autograd_thread: bool) -> Site:
    in_backward = any(raw.function == "backward" and "autograd" in raw.file for raw in stack)
    return describe_site(stack, backward=on_autograd_thread or in_backward)


class EntryReader:
    """A reader serves one dump, whose data must outlive it."""

    def __init__(self) -> None:
        self._by_identity: dict[tuple[object, ...], Any] = {}
        self._sites: dict[tuple[tuple[Raw, ...], bool], Site] = {}
        self._operations: dict[Operation, Operation] = {}

    def _once(self, read: Callable[..., _T], *values: object) -> _T:
        key = (read, *map(id, values))
        if key not in self._by_identity:
            self._by_identity[key] = read(*values)
        result: _T = self._by_identity[key]
        return result

    def _operation(self, title: object, *sizes_and_types: object) -> Operation:
        inputs = self._once(_tensors, *sizes_and_types[:2])
        outputs = self._once(_tensors, *sizes_and_types[2:])
        found = operation(text(title), inputs, outputs)
        return self._operations.setdefault(found, found)

    def _site(self, frames: object, on_autograd_thread: bool) -> Site:
        key = _stack(frames), on_autograd_thread
        if key not in self._sites:
            self._sites[key] = _site(*key)
        return self._sites[key]

    def read(self, entry: dict[str, Any], serial: int) -> Call:
        title = entry["profiling_name"]
        tensors = ("input_sizes", "input_dtypes", "output_sizes", "output_dtypes")
        thread = text(entry.get("thread_name", ""))
        started = whole_number(entry["time_created_ns"]) / 1e9
        state = text(entry["state"])
        if state != COMPLETED and entry.get("retired"):
            state = RETIRED
        ended = whole_number(entry.get("time_discovered_completed_ns") or 0) / 1e9
        return Call(
            group=text(listed(entry["process_group"])[0]),
            sequence=whole_number(entry["collective_seq_id"]),
            operation=self._once(self._operation, title, *(entry.get(k, _NONE) for k in tensors)),
            site=self._once(
                self._site, entry.get("frames", _NONE), thread.startswith("pt_autograd")
            ),
            started=started,
            ended=max(started, ended) if state in (COMPLETED, RETIRED) else 0.0,
            state=state,
            timeout=whole_number(entry.get("timeout_ms", 0)) / 1e3,
            on_device=not text(title).startswith("gloo"),
            serial=serial,
            batches=whole_number(entry.get("p2p_seq_id", 0)),
        )
