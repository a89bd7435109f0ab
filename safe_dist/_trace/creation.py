"""This module traces the creation of a group, which on gloo is a wait for all its members."""

import inspect
import sys
import time
from typing import Any

import torch.distributed as dist

from safe_dist import _backends
from safe_dist._compat import c10d
from safe_dist._model.digest import fingerprint
from safe_dist._trace.groups import BACKSTOP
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
    if recorder.rank not in members or given.get("pg_tag"):
        result = original(*call.args, **call.kwargs)
        traces.made = made if recorder.rank not in members else traces.made
        return result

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
    if traces.extend and all(backend.timeout_is_fixed() for backend in backends):
        given["timeout"] = max(BACKSTOP, trace.torch_timeout)
    try:
        if is_default and given["timeout"] is trace.torch_timeout:
            result = original(*call.args, **call.kwargs)  # The init handshake explains this one.
        else:
            with recorder.blocking(trace, "new_group", sys._getframe(), counted=False) as creation:
                if not is_default and all(backend.meets_in_the_store() for backend in backends):
                    _await_members(recorder, creation, given["store"])
                result = original(*call.args, **call.kwargs)
    except BaseException:
        trace.stop_comparing("")  # There is no group to compare.
        raise
    traces.bind(trace, result[0], by_device)
    return result
