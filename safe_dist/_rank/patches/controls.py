"""Patches on the methods by which a script changes a group's timeout, or aborts the group."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from safe_dist._rank.patches.patching import Function
from safe_dist._rank.torch_api import targets
from safe_dist._rank.trace.groups import GroupTrace
from safe_dist._rank.trace.recorder import Current, Recorder


def _traces_of(recorder: Recorder, owner: Any) -> list[GroupTrace]:
    """Return the traces of a process group, or the trace of one of its backends."""
    return [t for t in recorder.traces.all if t.group is owner or t.backend.handle is owner]


def _set_timeout(original: Function) -> Function:
    """A call keeps the timeout that it was issued under, so the next must not get the script's."""

    def set_timeout(owner: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder := Current.recorder:
            recorder.guarded(recorder.traces.adopt_all)  # A split has no trace until it is used.
        result = original(owner, *args, **kwargs)
        timeout = next(iter((*args, *kwargs.values())), None)
        if recorder and timeout is not None:
            limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
            for trace in _traces_of(recorder, owner):
                recorder.traces.change_timeout(trace, limit)
        return result

    return set_timeout


def _abort(original: Function) -> Function:
    """ProcessGroupNCCL2 reports an abort and a failed link by the same flag."""

    def abort(owner: Any, *args: Any, **kwargs: Any) -> Any:
        for trace in _traces_of(recorder, owner) if (recorder := Current.recorder) else ():
            trace.backend.aborted = True
        return original(owner, *args, **kwargs)

    return abort


def patches() -> Iterator[tuple[targets.Target, Callable[[Function], Function]]]:
    for target in targets.group_methods("set_timeout", "_set_default_timeout"):
        yield target, _set_timeout
    for target in targets.group_methods("abort"):
        yield target, _abort
