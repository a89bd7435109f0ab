"""Completion on a device, read from counters such as NCCL's flight recorder keeps."""

from safe_dist._backends.generic import Backend
from safe_dist._compat.nccl import Counters
from safe_dist._model.calls import Operation, Site
from safe_dist._trace.device_queue import DeviceQueue
from safe_dist._trace.groups import GroupTrace
from safe_dist._trace.pending import Call, Description


def queued(count, readings, messages=False):
    backend = Backend("device", serves_cpu=False)
    backend.counters = iter(readings).__next__
    trace = GroupTrace(1, "0", (0, 1), 0, backend)
    trace.messages = {"send:1:0": 1} if messages else {}
    what = Description(trace, Operation("all_reduce"), Site(), 0)
    calls = [Call(what, trace.head, 0.0, None) for _ in range(count)]
    for number, call in enumerate(calls, 1):
        call.sequence = number
    return trace, calls


def test_a_call_is_finished_only_once_the_device_has_passed_it():
    trace, calls = queued(5, [Counters(5, -1), Counters(5, 3)])
    assert DeviceQueue().finished(calls) == []
    assert DeviceQueue().finished(calls) == calls[:3]
    assert trace.completion_known


def test_without_counters_torch_keeps_the_timeout():
    trace, calls = queued(2, [None])
    assert DeviceQueue().finished(calls) == calls
    assert not trace.completion_known


def test_with_messages_the_counters_show_only_an_empty_or_a_moving_queue():
    readings = [Counters(9, 4), Counters(9, 4), Counters(9, 5), Counters(9, 9)]
    trace, calls = queued(3, readings, messages=True)
    queue = DeviceQueue()
    assert [queue.finished(calls) for _ in range(4)] == [[], [], calls[:2], calls]
    assert not trace.completion_known
