"""A dump that comes through a pipe has no name, and so no rank. Only its own calls can be told."""

import time
from collections.abc import Iterator

from safe_dist._cli.terminal import InputError
from safe_dist._diagnose.wording.phrases import call_name, describe, frames_of
from safe_dist._explain.dumps import assembly
from safe_dist._explain.dumps.dump import read_dump
from safe_dist._explain.dumps.dump_search import looks_like_a_dump
from safe_dist._explain.dumps.plain import MOST_BYTES
from safe_dist._model.codec import UnreadableError
from safe_dist._model.codes import UNKNOWN
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at


class PipedDumpError(Exception):
    """What was to be read as a log is a dump."""

    def __init__(self, content: bytes) -> None:
        self.content = content


def screen(head: bytes, rest: Iterator[bytes]) -> None:
    """A pipe cannot be read twice, so the error carries what it held."""
    if looks_like_a_dump(head):
        content = bytearray(head)
        while len(content) <= MOST_BYTES and (chunk := next(rest, b"")):
            content += chunk
        raise PipedDumpError(bytes(content))


def diagnose(content: bytes) -> Diagnosis:
    try:
        dump = read_dump(content, time.time())
    except UnreadableError as error:
        raise InputError(f"cannot read the piped dump: {error}") from None
    if not dump.calls:
        raise InputError("the piped dump holds no call")
    # The rank is only a key here, and is never shown.
    (snapshot,) = assembly.snapshots({0: dump}, "")
    if snapshot.waits:
        record = snapshot.waits[0].record
        summary = f"the piped dump's rank had not finished {call_name(record)}{at(record.site)}"
    else:
        record = snapshot.history[-1]
        summary = f"the piped dump's rank last called {call_name(record)}{at(record.site)}"
    number = "" if record.operation.is_message else f"#{record.position} of group {record.group}: "
    return Diagnosis(
        UNKNOWN,
        culprits=(),
        summary=summary,
        entries=(Entry(number + describe(record), frames_of(record.site)),),
        why="only a dump's name tells its rank, so a pipe's first dump is read alone",
        fix="to compare the ranks, copy their dumps into a folder, keep the names, and explain it",
    )
