"""Traces the creation of a group, which on gloo is itself a wait for all its members."""

import inspect
import sys
import time
from typing import Any

import torch.distributed as dist

from safe_dist._compat import c10d
from safe_dist._model.digest import fingerprint
from safe_dist._trace.groups import BACKSTOP, GroupTrace
from safe_dist._trace.patching import Function
from safe_dist._trace.recorder import Current, Recorder


def new_group(original: Function) -> Function:
    signature = inspect.signature(original)

    def create(*args: Any, **kwargs: Any) -> Any:
        if (recorder := Current.recorder) is None:
            return original(*args, **kwargs)
        return _create(recorder, original, signature.bind(*args, **kwargs))

    return create


def _await_members(recorder: Recorder, trace: GroupTrace, store: Any) -> None:
    """gloo's own wait for them cannot be interrupted, and counts a working rank's time too."""
    key = f"safe_dist/{trace.name}/{fingerprint(trace.members):x}"
    arrived, began = store.add(key, 1), time.monotonic()
    while arrived < len(trace.members) and recorder.traces.extend:
        if recorder.supervisor.error:
            recorder.supervisor.raise_error()
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.25))
        arrived = store.add(key, 0)


def _create(recorder: Recorder, original: Function, call: inspect.BoundArguments) -> Any:
    traces, given = recorder.traces, call.arguments
    name, members = str(given["group_name"]), tuple(given["global_ranks_in_group"])
    is_default = not dist.is_initialized()
    if is_default:
        members = tuple(range(given["group_size"]))
        if recorder.store_prefix:
            given["store"] = dist.PrefixStore(recorder.store_prefix, given["store"])
    # A group that has no trace yet would look like one that this rank numbered differently.
    traces.adopt_all()
    made = int(name) + 1 if name.isdecimal() else traces.made
    # With a tag, torch may hand back a group that it already has.
    if recorder.rank not in members or given.get("pg_tag"):
        result = original(*call.args, **call.kwargs)
        traces.made = made if recorder.rank not in members else traces.made
        return result

    trace = traces.open(name, members)
    backends = set(c10d.device_backends(given["backend"]).values())
    trace.connected = "gloo" in backends or given.get("device_id") is not None
    trace.created = recorder.sites.find(sys._getframe()).site
    trace.label = "default" if is_default else str(given.get("group_desc") or "")
    # DeviceMesh passes on the limit from options that it has used before, which is then ours.
    if given["timeout"] == BACKSTOP:
        given["timeout"] = c10d.default_timeout(given["backend"])
    trace.torch_timeout = given["timeout"]
    trace.own_timeout = not is_default and not c10d.is_torchs_default(trace.torch_timeout)
    traces.default = trace if is_default else traces.default
    traces.made = made
    if traces.extend and backends == {"gloo"} and c10d.gloo_timeout_is_fixed():
        given["timeout"] = max(BACKSTOP, trace.torch_timeout)
    try:
        if is_default and given["timeout"] is trace.torch_timeout:
            result = original(*call.args, **call.kwargs)  # The roll call explains this one.
        else:
            with recorder.blocking(trace, "new_group", sys._getframe(), counted=False):
                if backends == {"gloo"} and not is_default:
                    _await_members(recorder, trace, given["store"])
                result = original(*call.args, **call.kwargs)
    except BaseException:
        trace.broken = True
        raise
    traces.bind(trace, result[0], given["backend"])
    return result
