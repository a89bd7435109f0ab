"""This module traces the creation of a group and its connecting, which are waits for its members.

gloo connects when a group is made. NCCL does at its first call or, with `device_id`, splits the
default group's communicator, which takes every rank of the job.
"""

import contextlib
import inspect
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from safe_dist import _backends
from safe_dist._compat import c10d
from safe_dist._faults import tolerate
from safe_dist._model.digest import fingerprint
from safe_dist._trace.groups import BACKSTOP, GroupTrace
from safe_dist._trace.patching import Function
from safe_dist._trace.pending import Call
from safe_dist._trace.recorder import Current, Recorder


def new_group(original: Function) -> Function:
    signature = inspect.signature(original)

    def create(*args: Any, **kwargs: Any) -> Any:
        if (recorder := Current.recorder) is None:
            return original(*args, **kwargs)
        return _create(recorder, original, signature.bind(*args, **kwargs))

    return create


@contextlib.contextmanager
def connecting(recorder: Recorder, call: Call, link: int) -> Iterator[None]:
    """A device backend fetches its group's id from the store, under the store's own timeout."""
    traces = recorder.traces
    trace = call.description.trace
    call.connects = True
    before = None
    # Nothing interrupts that wait, so under `raise`, which ends no process, torch has to time it.
    timed = (traces.extend or traces.awaits_handshake) and recorder.settings.on_error == "stop"
    if timed and not trace.connected:
        with tolerate("lengthening the store's timeout", KeyError, RuntimeError):
            store = c10d.group_store(trace.group)
            before = store.timeout
            store.set_timeout(max(BACKSTOP, before))
            trace.was_extended = True
    try:
        yield
    finally:
        # The groups share one client, so another thread may have lengthened it first.
        if before is not None and before < BACKSTOP:
            store.set_timeout(before)
    trace.links.add(link)
    call.connects = False


@contextlib.contextmanager
def _splitting(recorder: Recorder, parent: GroupTrace | None) -> Iterator[None]:
    if parent is None or len(parent.members) == 1:
        yield
        return
    with recorder.blocking(recorder.traces.splits_of(parent), "new_group", sys._getframe()) as call:
        call.connects = True
        yield
    if recorder.stopping:
        recorder.hooks.raise_if_doomed(call)


def split_group(original: Function) -> Function:
    def split(group: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = Current.recorder
        if recorder is None or (parent := recorder.traces.on_device(group)) is None:
            return original(group, *args, **kwargs)
        with _splitting(recorder, parent):
            child = original(group, *args, **kwargs)
        if child is not None and parent is not recorder.traces.default:
            recorder.traces.parents[child.group_name] = parent.name
        return child

    return split


def shrink(original: Function) -> Function:
    """The smaller group copies its parent's timeout, which has to be the real one by then."""

    def shrink(handle: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = Current.recorder
        traces = recorder.traces.all if recorder else ()
        trace = next((trace for trace in traces if trace.backend.handle is handle), None)
        if recorder and trace and trace is recorder.traces.default:
            recorder.hooks.stand_down("shrink_group gives the job's ranks new numbers")
        if not (recorder and trace and trace.extended):
            return original(handle, *args, **kwargs)
        with c10d.temporary_timeout(trace.group, trace.torch_timeout):
            return original(handle, *args, **kwargs)

    return shrink


def _await_members(recorder: Recorder, creation: Call, store: Any) -> None:
    """gloo's own wait for them cannot be interrupted, and counts a working rank's time too."""
    trace = creation.description.trace
    key = f"safe_dist/{trace.name}/{fingerprint(trace.members):x}"
    arrived = store.add(key, 1)
    began = time.monotonic()
    while arrived < len(trace.members) and recorder.traces.extend:
        recorder.hooks.raise_if_doomed(creation)
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.25))
        arrived = store.add(key, 0)


def _create(recorder: Recorder, original: Function, call: inspect.BoundArguments) -> Any:
    traces = recorder.traces
    given = call.arguments
    name = str(given["group_name"])
    members = tuple(given["global_ranks_in_group"])
    is_default = not dist.is_initialized()
    if is_default:
        members = tuple(range(given["group_size"]))
        if recorder.store_prefix:
            given["store"] = dist.PrefixStore(recorder.store_prefix, given["store"])
    elif not (members and c10d.shares_the_jobs_store(given["store"])):
        result = original(*call.args, **call.kwargs)
        if isinstance(result[0], dist.ProcessGroup):
            traces.ignore(result[0])
        return result
    # A group that has no trace yet would look like one that this rank numbered differently.
    traces.adopt_all()
    made = int(name) + 1 if name.isdecimal() else traces.made
    # With a tag, torch may hand back a group that it already has.
    if given.get("pg_tag"):
        result = original(*call.args, **call.kwargs)
        traces.made = made if recorder.rank not in members else traces.made
        return result
    parent = traces.on_device(dist.group.WORLD) if not is_default and c10d.splits_world() else None
    if recorder.rank not in members:
        traces.made = made
        with _splitting(recorder, parent):
            return original(*call.args, **call.kwargs)

    by_device = _backends.by_device(given["backend"])
    backends = list(by_device.values())
    trace = traces.open(name, members, backends[0])
    bound = given.get("device_id") is not None
    trace.connected = any(b.connects_at_creation(device_bound=bound) for b in backends)
    trace.created = recorder.sites.find(sys._getframe()).site
    trace.label = "default" if is_default else str(given.get("group_desc") or "")
    # DeviceMesh passes on the limit from options that it has used before, which is then ours.
    if given["timeout"] == BACKSTOP:
        given["timeout"] = _backends.default_timeout(given["backend"])
    trace.torch_timeout = given["timeout"]
    trace.own_timeout = not is_default and not c10d.is_torchs_default(trace.torch_timeout)
    traces.default = trace if is_default else traces.default
    traces.made = made
    for backend in backends:
        backend.prepare()
    if traces.extend and all(b.timeout_is_fixed() and b.can_replace_timeout() for b in backends):
        given["timeout"] = max(BACKSTOP, trace.torch_timeout)
    try:
        if is_default and given["timeout"] is trace.torch_timeout:
            result = original(*call.args, **call.kwargs)  # The init handshake explains this one.
        else:
            with recorder.blocking(trace, "new_group", sys._getframe(), counted=False) as creation:
                if not is_default and all(backend.meets_in_the_store() for backend in backends):
                    _await_members(recorder, creation, given["store"])
                creation.connects = trace.on_device
                with _splitting(recorder, parent if trace.on_device else None):
                    result = original(*call.args, **call.kwargs)
    except BaseException:
        trace.stop_comparing("")  # There is no group to compare.
        raise
    traces.bind(trace, result[0], by_device)
    return result
