"""Trace the creation of a group and its connecting, which are waits for its members.

gloo and ProcessGroupNCCL2 connect when a group is made, and the legacy NCCL class at its first
call. Once the default group is bound to a GPU, a new NCCL group splits its communicator, which
takes every rank of the job.
"""

import contextlib
import inspect
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from safe_dist._faults import tolerate
from safe_dist._model.digest import fingerprint
from safe_dist._rank.backends import by_device, default_timeout
from safe_dist._rank.patches.patching import Function
from safe_dist._rank.torch_api import c10d
from safe_dist._rank.trace.groups import LONG_TIMEOUT, GroupTrace
from safe_dist._rank.trace.pending import Call
from safe_dist._rank.trace.recorder import Current, Recorder


def new_group(original: Function) -> Function:
    """Wrap `_new_process_group_helper`, through which torch makes every group but a split."""
    signature = inspect.signature(original)

    def create(*args: Any, **kwargs: Any) -> Any:
        if (recorder := Current.recorder) is None:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        entered = False

        def call_torch() -> Any:
            nonlocal entered
            entered = True
            return original(*call.args, **call.kwargs)

        try:
            return _create(recorder, call_torch, call.arguments)
        except (AttributeError, KeyError, TypeError) as error:
            if entered:
                raise
            recorder.own_fault(error)  # One of torch's private names has changed.
        return call_torch()

    return create


@contextlib.contextmanager
def connecting(recorder: Recorder, call: Call, link: int) -> Iterator[None]:
    """Mark a call that connects its link, and adjust the limit on its wait for NCCL's id.

    The legacy class waits under the store's timeout, and ProcessGroupNCCL2 under the group's.
    Nothing interrupts that wait, so under `raise`, which ends no process, torch has to time it.
    """
    traces = recorder.traces
    trace = call.description.trace
    call.connects = True
    ends_processes = recorder.settings.on_error == "stop"
    with contextlib.ExitStack() as undo:
        if not trace.connected and ends_processes and (traces.extend or traces.awaits_handshake):
            with tolerate("lengthening the store's timeout", KeyError, RuntimeError):
                store = c10d.group_store(trace.group)
                # The groups share one client, so another thread may have lengthened it first.
                if (before := store.timeout) < LONG_TIMEOUT:
                    store.set_timeout(LONG_TIMEOUT)
                    undo.callback(store.set_timeout, before)
                trace.was_extended = True
        elif not (trace.connected or trace.links) and trace.extended:
            undo.enter_context(c10d.temporary_timeout(trace.group, trace.torch_timeout))
        yield
    trace.links.add(link)
    call.connects = False


@contextlib.contextmanager
def _splitting(recorder: Recorder, parent: GroupTrace | None) -> Iterator[None]:
    """Trace the block as a wait for all of `parent`, whose communicator is being split."""
    if parent is None or len(parent.members) == 1:
        yield
        return
    with recorder.blocking(recorder.traces.splits_of(parent), "new_group", sys._getframe()) as call:
        call.connects = True
        yield
    if recorder.stopping:
        recorder.hooks.raise_if_doomed(call)


def split_group(original: Function) -> Function:
    """Wrap `ProcessGroup.split_group`."""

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
    """Wrap `Backend.shrink`, which copies the parent's timeout and so must see the real one."""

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
    """Wait for the members. torch's own wait cannot be interrupted, and ignores progress."""
    trace = creation.description.trace
    key = f"safe_dist/{trace.name}/{fingerprint(trace.members):x}"
    arrived = store.add(key, 1)
    began = time.monotonic()
    while arrived < len(trace.members) and recorder.traces.extend:
        recorder.hooks.raise_if_doomed(creation)
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.25))
        arrived = store.add(key, 0)


def _connect_default(recorder: Recorder, trace: GroupTrace, call_torch: Function) -> Any:
    """Time the default group's set-up on a device, which has no limit on stock torch.

    Its errors are left to the init handshake, after which a script may try again.
    """
    with recorder.blocking(trace, "new_group", sys._getframe(), counted=False) as creation:
        creation.connects = True
        try:
            return call_torch()
        except RuntimeError as error:
            failure = error
    raise failure


def _create(recorder: Recorder, call_torch: Function, given: dict[str, Any]) -> Any:
    """Create a group by `call_torch`, which sees the changes that are made to `given`."""
    traces = recorder.traces
    name = str(given["group_name"])
    members = tuple(given["global_ranks_in_group"])
    is_default = not dist.is_initialized()
    if is_default:
        members = tuple(range(given["group_size"]))
        if recorder.store_prefix:
            given["store"] = dist.PrefixStore(recorder.store_prefix, given["store"])
    elif not (members and c10d.shares_the_jobs_store(given["store"])):
        result = call_torch()
        if isinstance(result[0], dist.ProcessGroup):
            traces.ignore(result[0])
        return result
    # A group that has no trace yet would look like one that this rank numbered differently.
    traces.adopt_all()
    made = int(name) + 1 if name.isdecimal() else traces.made
    # With a tag, torch may hand back a group that it already has.
    if given.get("pg_tag"):
        result = call_torch()
        traces.made = made if recorder.rank not in members else traces.made
        return result
    options = given.get("backend_options")
    splits = not is_default and c10d.splits_world(given["backend"], options)
    parent = traces.on_device(dist.group.WORLD) if splits else None
    if recorder.rank not in members:
        traces.made = made
        with _splitting(recorder, parent):
            return call_torch()

    of_device = by_device(given["backend"])
    backends = list(of_device.values())
    trace = traces.open(name, members, backends[0])
    bound = given.get("device_id") is not None
    eager = [b for b in backends if b.connects_at_creation(device_bound=bound, options=options)]
    trace.connected = bool(eager) and not given.get("enable_reconfigure")
    trace.created = recorder.sites.find(sys._getframe()).site
    trace.label = "default" if is_default else str(given.get("group_desc") or "")
    # DeviceMesh passes on the limit from options that it has used before, which is then ours.
    if given["timeout"] == LONG_TIMEOUT:
        given["timeout"] = default_timeout(given["backend"])
    trace.torch_timeout = given["timeout"]
    trace.own_timeout = not is_default and not c10d.is_torchs_default(trace.torch_timeout)
    traces.default = trace if is_default else traces.default
    traces.made = made
    for backend in backends:
        backend.prepare()
    if traces.extend and all(b.timeout_is_fixed() and b.can_replace_timeout() for b in backends):
        given["timeout"] = max(LONG_TIMEOUT, trace.torch_timeout)
    try:
        if is_default and trace.connected and trace.on_device and trace.backend in eager:
            result = _connect_default(recorder, trace, call_torch)
        elif is_default and given["timeout"] is trace.torch_timeout:
            result = call_torch()  # The init handshake explains this one.
        else:
            parent = parent if trace.on_device else None
            with recorder.blocking(trace, "new_group", sys._getframe(), counted=False) as creation:
                unsplit = (b for b in backends if not (parent and b.on_device))
                if not is_default and any(b.meets_in_the_store(options) for b in unsplit):
                    _await_members(recorder, creation, given["store"])
                creation.connects = trace.on_device
                with _splitting(recorder, parent):
                    result = call_torch()
    except BaseException:
        trace.stop_comparing("")  # There is no group to compare.
        raise
    recorder.guarded(lambda: traces.bind(trace, result[0], of_device))
    return result
