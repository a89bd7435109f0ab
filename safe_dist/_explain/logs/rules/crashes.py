"""Find an exception on one rank, which the others then waited for or lost."""

import re

from safe_dist._model.ranks import name_ranks

from ..evidence import Event
from ..phrases import shorten
from ..reading import Reading
from .case import MISMATCHES, Case, name_processes, ranks_of, where
from .deaths import MEMORY_ADVICE
from .gpu_memory import add_memory_figures

# An exception followed by this much output was survived, unless something says otherwise.
_NEARBY_LINES = 300
_OUT_OF_MEMORY = re.compile(r"(?i:CUDA|HIP|XPU|NPU)(?: [Ee]rror:)? out of memory|OutOfMemoryError")
_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator: (?:can't|not enough)|^(?:Array)?MemoryError")
_CHILD_KILLED = re.compile(r"DataLoader worker.*(?:Killed|exited unexpectedly)|Actor\w*Error")
_TOLD_TO_STOP = re.compile(r"killed by signal: (?:Terminated|Hangup|Interrupt)")
_ADVICE = (
    (
        re.compile(r"more than 1EB"),
        "so large a size is garbage: if this is an object collective, the ranks' calls differed",
    ),
    (_NO_HOST_MEMORY, MEMORY_ADVICE),
    (_OUT_OF_MEMORY, "lower the batch size or the longest input, and check who else uses that GPU"),
    (
        re.compile(r"DataLoader worker.*(?:Bus error|shared memory)"),
        "a loader's worker likely ran out of shared memory: enlarge /dev/shm (docker --shm-size)",
    ),
    (
        re.compile(r"DataLoader worker.*(?:Killed|exited unexpectedly)"),
        "a loader's worker died, likely for lack of host memory: check dmesg, lower num_workers",
    ),
    (
        re.compile(r"NVLink|nvlink|launch failure"),
        "this may be faulty hardware: look for Xid lines in that machine's dmesg",
    ),
    (
        re.compile(r"STATUS_ALLOC_FAILED"),
        "likely the GPU had no memory left for that library: see in nvidia-smi who holds it",
    ),
    (
        re.compile(r"busy or unavailable"),
        "likely the GPU is in exclusive mode and taken, or has failed: see nvidia-smi",
    ),
    (
        re.compile(r"CUDA error"),
        "CUDA reports errors late: rerun with CUDA_LAUNCH_BLOCKING=1 to find the line at fault",
    ),
)


def certain_crash(case: Case) -> Reading | None:
    """Diagnose an exception that the log shows was not caught, and that no failure preceded."""
    crashes = [e for e in case.causes("crash", "cuda-error") if e["uncaught"] or e.kind != "crash"]
    if case.evidence.first("oom-kill"):
        crashes = [crash for crash in crashes if not _CHILD_KILLED.search(crash["text"])]
    mismatches = case.causes(*MISMATCHES)
    if not crashes or any(mismatch.precedes(crashes[0]) for mismatch in mismatches):
        return None
    # A rank that lost its peer, or was told to stop, often fails again while it cleans up.
    hurt = {event.process: event for event in reversed(case.symptoms) if event.process is not None}
    stops = [event for event in case.evidence.of("cancelled") if event["why"]]
    crashes = [
        crash
        for crash in crashes
        if not (crash.process in hurt and hurt[crash.process].precedes(crash))
        and not any(stop.precedes(crash) for stop in stops)
        and not _TOLD_TO_STOP.search(crash["text"])
    ]
    return _crash_reading(case, crashes, certain=True) if crashes else None


def probable_crash(case: Case) -> Reading | None:
    """Diagnose an exception just before a process failed, with no sign of whether it was caught."""
    failures = [exit.event for exit in case.exits if not exit.signal]
    endings = _first_per_source([*failures, *case.symptoms])
    crashes = []
    for crash in case.causes("crash"):
        ending = endings.get(crash.source)
        if ending is None:
            # The file of a rank that died holds nothing else; the symptoms are in the others.
            is_fatal = bool(case.symptoms)
        elif ending.kind.endswith("timeout") and not _OUT_OF_MEMORY.search(crash["text"]):
            # Under a launcher, a fatal exception would have ended the job before any timeout.
            is_fatal = False
        else:
            is_fatal = 0 <= ending.line - crash.line <= _NEARBY_LINES
            is_fatal |= ending.kind in ("peer-closed", "store-lost") and ending.precedes(crash)
        if is_fatal and not crash["uncaught"] and not _TOLD_TO_STOP.search(crash["text"]):
            crashes.append(crash)
    # The exception nearest the end is the one that the process did not survive.
    return _crash_reading(case, crashes[::-1], certain=False) if crashes else None


def lone_out_of_memory(case: Case) -> Reading | None:
    """Diagnose a failed GPU allocation in an excerpt that shows nothing of the job's end."""
    crashes = [e for e in case.evidence.of("crash") if _OUT_OF_MEMORY.search(e["text"])]
    return _crash_reading(case, crashes[::-1], certain=False) if crashes else None


def _first_per_source(events: list[Event]) -> dict[int, Event]:
    """Return each log file's first event, by the file's index."""
    return {event.source: event for event in sorted(events, key=lambda event: -event.line)}


def _crash_key(crash: Event) -> str:
    """Return the start of an exception's text without its numbers, which differ between ranks."""
    return re.sub(r"[\d.]+", "", crash["text"])[:40]


def _crash_reading(case: Case, crashes: list[Event], certain: bool) -> Reading:
    """Build the reading that blames the first of `crashes`, and those that are like it."""
    first = crashes[0]
    same = [crash for crash in crashes if _crash_key(crash) == _crash_key(first)]
    others = [crash for crash in crashes if _crash_key(crash) != _crash_key(first)]
    who = name_processes(same)
    culprits = ranks_of(same)
    failed = [exit for exit in case.exits if not exit.signal]
    if not culprits and len(failed) == 1 and first.count == 1 and not case.symptoms:
        who = failed[0].who()
        culprits = ranks_of([failed[0].event])

    out_of_memory = _OUT_OF_MEMORY.search(first["text"])
    what = "ran out of GPU memory" if out_of_memory else f"raised {shorten(first['text'], 90)}"
    if out_of_host_memory := _NO_HOST_MEMORY.search(first["text"]):
        what = "could not allocate host memory"
    quote = first["text"].partition(". Tried to allocate")[0]
    reading = Reading(
        "gpu-out-of-memory" if out_of_memory else "rank-crashed",
        f"{who} {what}" if certain else f"likely first cause: {who} {what}",
        proven=[f"{name_processes(same)} failed{where(same)} with {quote}"],
        culprits=culprits,
    )
    if out_of_host_memory:
        reading.code = "host-out-of-memory"
    if others:
        alike = [crash for crash in others if _crash_key(crash) == _crash_key(others[0])]
        text = shorten(others[0]["text"], 120)
        reading.proven.append(f"{name_processes(alike)} also raised {text}")
    if not certain:
        reading.proven += [str(exit) for exit in failed[:1]]
        reading.likely.append("that exception stopped its rank, and the job's failure followed")
        if not failed:
            reading.unknown.append("whether the script caught the exception and went on")
    elif case.symptoms:
        reading.likely.append("the other ranks' errors follow from this one")
    if not culprits and first.count > 1:
        reading.likely.append(f"several ranks raised it, since it appears {first.count} times")
    elif not culprits:
        reading.unknown.append("which rank raised it: the traceback carries no rank")
    if first.kind == "cuda-error":
        reading.misleading.append("NCCL's watchdog only noticed the CUDA error; a kernel made it")
    advice = next((text for pattern, text in _ADVICE if pattern.search(first["text"])), None)
    reading.next_steps.append(advice or "fix that exception; its full traceback is in the log")
    if out_of_memory:
        add_memory_figures(reading, case, first)
    case.add_victims(reading)
    # A rank with an exception of its own is no mere victim.
    reading.victims -= ranks_of(others)
    stopped = case.stopped_by_launcher() - culprits
    if culprits and (stopped := stopped - reading.victims - ranks_of(others)):
        reading.bystanders.append(f"torchrun stopped {name_ranks(stopped)} with SIGTERM")
        reading.victims |= stopped
    return reading
