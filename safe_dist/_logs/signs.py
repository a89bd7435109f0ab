"""The one-line messages that mean something, as torch 1.8 to 2.13 and its launchers word them.

Patterns are searched for, never anchored, so a prefix or a progress bar in front does no harm.
Every repetition is bounded or confined to a token, so no line takes long.
"""

import re
from typing import NamedTuple


class Sign(NamedTuple):
    kind: str
    cue: str  # Plain text that the line must hold. Each distinct cue costs a pass over the log.
    pattern: re.Pattern[str]


def _signs(kind: str, cue: str, *patterns: str) -> list[Sign]:
    # "#" stands for a number, short enough that int() accepts it.
    return [Sign(kind, cue, re.compile(p.replace("#", r"\d{1,20}"), re.ASCII)) for p in patterns]


# "[PG 1 Rank 0]", "[PG 0 (default_pg) Rank 0]", "[PG ID 2 PG GUID 5(tp) Rank 0]" or "[Rank 0]".
_GROUP = (
    r"\[(?:PG (?:ID )?(?P<pg>\w{1,64})(?: PG GUID (?P<guid>[^\s(]{1,64}))? ?"
    r"(?:\((?P<name>[^)]{0,60})\))? ?)?Rank (?P<member>#)\] {0,2}"
)
# Each field needs its closing mark, so that a number cut by another rank's output is not read.
_WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<seq>#), )?(?:OpType=(?P<op>\w{1,40})[,)])?"
    r"(?: TensorShape=.{0,200}?\],)?(?: NumelIn=(?P<size>#), NumelOut=(?P<size_out>#),)?"
    r"(?: Timeout\(ms\)=(?P<ms>#)\))?"
)
_RAISED = r"(?:RuntimeError|Dist[A-Z][a-z]+Error): "

_NCCL = [
    *_signs(
        "nccl-timeout",
        "imeout",
        rf"\[Rank (?P<member>#)\] (?:Watchdog c|C)aught collective operation timeout:? ?"
        rf"(?:{_WORK})?",
        rf"\[Rank (?P<member>#)\] Work {_WORK} timed out in blocking wait",
    ),
    *_signs("bare-timeout", "imeout", r"(?<!\] )Watchdog caught collective operation timeout: "),
    *_signs("bare-timeout", "imed out", r"RuntimeError: Operation timed out!"),
    *_signs(
        "desync",
        "didn't join",
        r"\[(?P<absent>#(?:, #){0,400})\] finished collective .#, but didn't join collective",
    ),
    *_signs(
        "nccl-status",
        "ast enqueued",
        _GROUP + r"(?:Exception \(either[^:]{0,60}|Timeout at NCCL work|failure detected by"
        r"[^:]{0,60}): (?P<seq>#)\b",
    ),
    *_signs(
        "nccl-status",
        "terminated with",
        _GROUP + r"\w+ \w+ watchdog thread terminated with exception: .{0,80}?SeqNum=(?P<seq>#),",
    ),
    *_signs(
        "dump-signal",
        "ast enqueued",
        _GROUP + r"Received a .{0,200}?Last enqueued NCCL work: (?P<enqueued>-?#), "
        r"last completed NCCL work: (?P<completed>-?#)[.,]",
    ),
    *_signs(
        "watchdog-stuck",
        "ProcessGroupNCCL",
        _GROUP + r"(?:ProcessGroupNCCL's watchdog got stuck|Heartbeat monitor timed out)",
    ),
    *_signs(
        "nccl-error",
        "NCCL error",
        r"NCCL error(?: in: \S{1,300},|:) (?P<what>invalid usage|invalid argument|internal error"
        r"|unhandled \w+ error|remote process exited)",
    ),
    *_signs(
        "nccl-error",
        "nccl",
        r"nccl(?P<code>InvalidUsage|InvalidArgument|(?:Internal|System|UnhandledCuda|Remote)Error):",
    ),
    *_signs("nccl-aborted", "Error", r"NCCL communicator was aborted"),
    *_signs("nccl-detail", "NCCL WARN", r"NCCL WARN (?P<text>.{1,200})"),
    *_signs(
        "duplicate-gpu",
        "Duplicate GPU",
        r"Duplicate GPU detected ?: rank (?P<a>#) and rank (?P<b>#) both on CUDA device",
    ),
    *_signs(
        "no-nccl-id",
        "nccl",
        r"\[(?P<member>#)\] is setting up NCCL communicator and retr\w+ ncclUniqueId"
        r"(?:.{0,80}? by key '(?P<key>[^']{0,40})'.{0,80}? got \w+: (?P<why>.{0,60}))?",
    ),
    *_signs("group-size", "nranks", r" nranks (?P<size>#) "),
    *_signs(
        "cuda-error",
        "CUDA error",
        r"(?:terminated with exception:|what\(\): ) (?P<text>CUDA error: .{1,120})",
    ),
]

_GLOO = [
    *_signs(
        "gloo-timeout",
        "imed out",
        r"Timed out waiting (?P<ms>#) ?ms for (?:recv|send) operation",
    ),
    *_signs("gloo-timeout", "imeout", r"pair\.cc:#\] (?:Read|Write) timeout"),
    *_signs("bare-timeout", "imeout", r"Application timeout caused pair closure"),
    *_signs("gloo-size", "op.nbytes", r"length <= op\.nbytes\.?(?: (?P<got>#) vs (?P<room>#))?"),
    *_signs(
        "peer-closed",
        "gloo",
        r"(?:Connection closed by peer|(?:Read error|writev|Socket closed|Socket unexpectedly "
        r"closed))(?: \[(?P<peer>[\w.:%]{1,60})\])?",
    ),
    *_signs("no-mesh", "Error", r"Gloo connectFullMesh failed|Unable to find address for"),
    *_signs(
        "barrier-absent",
        "monitoredBarrier",
        r"Ranks? (?P<absent>#(?:, #){0,400}) failed to pass monitoredBarrier in (?P<ms>#)",
    ),
]

_STORE = [
    *_signs(
        "address-in-use",
        "Error",
        _RAISED + r"(?:.{0,300}?(?:port: |\]:|0\.0\.0\.0:)(?P<port>#))?.{0,200}?"
        r"(?:[Aa]ddress already in use|EADDRINUSE|Only one usage of each socket)",
    ),
    *_signs(
        "too-few-joined",
        "imed out",
        r"Timed out after # seconds waiting for clients\. (?P<joined>#)/(?P<size>#) clients",
        r"Timed out initializing process group in store based barrier.{0,120}?"
        r"world_size=(?P<size>#), \w+=(?P<joined>#)",
    ),
    *_signs(
        "store-unreachable",
        "imed out",
        r"client socket has timed out after \w+ while trying to connect to "
        r"\((?P<host>[^,]{1,100}), (?P<port>#)\)",
        r"Error: connect\(\) timed out",
    ),
    *_signs(
        "store-unreachable",
        "Error",
        _RAISED + r"The client socket has failed to connect to any network address of "
        r"\((?P<host>[^,]{1,100}), (?P<port>#)\)",
    ),
    *_signs(
        "store-timeout",
        "imeout",
        _RAISED + r"(?:Socket Timeout|[Ww]ait timeout|Timeout waiting for key)",
        r"RendezvousTimeoutError(?![\w(])",
    ),
    *_signs(
        "store-lost",
        "Error",
        _RAISED + r"(?:Connection reset by peer|Broken pipe|[Ff]ailed to recv, got 0 bytes)",
        r"Rendezvous(?:Connection|Closed)Error(?![\w(])",
    ),
    *_signs("exit-barrier", "Error", r"Error waiting on exit barrier"),
]

_MISMATCHES = [
    *_signs(
        "fingerprint",
        "Error",
        r"(?P<peer>but )?Rank (?P<member>#) is running (?:inconsistent )?collective: "
        r"CollectiveFingerPrint\((?:SequenceNumber=(?P<seq>#),? ?)?OpType=(?P<op>\w{1,40})"
        r"(?:, TensorShape=(?P<shape>\[[\d, ]{0,60}\]))?(?:, TensorDtypes=(?P<dtype>\w{1,20}))?",
    ),
    *_signs(
        "ddp-count",
        "Error",
        r"DDP expects same model across all ranks, but Rank (?P<member>#) has (?P<own>#) params, "
        r"while rank (?P<other>#) has inconsistent (?P<theirs>-?#) params",
    ),
    *_signs(
        "ddp-shape",
        "Error",
        r"(?:params|replicas\[0\])\[(?P<index>#)\] in this process with .{0,100}? appears not to "
        r"match (?P<aspect>sizes|strides)",
    ),
    *_signs("ddp-unused", "Error", r"Expected to have finished reduction in the prior iteration"),
    *_signs(
        "ddp-unused-list",
        "receive grad",
        r"did not receive grad for rank #: (?P<which>\S.{0,100})",
    ),
    *_signs("ddp-twice", "Error", r"Expected to mark a variable ready only once"),
]

_LAUNCHERS = [
    *_signs(
        "safe-dist",
        "safe-dist:",
        r"safe-dist: (?P<severity>error|warning)\[(?P<code>[\w-]{1,40})\]: (?P<summary>.{1,300})",
    ),
    *_signs("safe-dist-file", " saved: ", r" saved: (?P<path>\S.{0,200}finding[\w-]*\.json)"),
    *_signs(
        "exit",
        "exitcode",
        r"failed \(exitcode: (?P<code>-?#)\) local_rank: (?P<local>#) \(pid: (?P<pid>#)\)",
    ),
    *_signs(
        "exit",
        "terminated with",
        r"process (?P<local>#) terminated with (?:signal (?P<signal>SIG\w+)|exit code (?P<code>#))",
        r"\[rank: (?P<rank>#)\] Child process with PID # terminated with code (?P<code>-?#)",
    ),
    *_signs("exit", "return code", r"exits with return code = (?P<code>-?#)"),
    *_signs(
        "exit",
        " signal",
        r"process rank (?P<rank>#) with PID # on node (?P<host>\S{1,80}) exited on signal "
        r"(?P<signal>#)",
    ),
    *_signs(
        "task-exit",
        "srun: error",
        r"srun: error: (?P<host>\S{1,80}): tasks? (?P<task>[\d,-]{1,40}): "
        r"(?:Exited with exit code (?P<code>#)|(?P<signal>Killed|Segmentation|Bus error|Aborted))",
    ),
    *_signs("root-cause", "Root Cause", r"Root Cause \(first observed failure\)|Root Cause:"),
    *_signs("terminated", " signal", r"Sending process (?P<pid>#) closing signal"),
    *_signs("forced", "forcefully", r"Unable to shutdown process (?P<pid>#) via"),
    *_signs(
        "launcher-signal",
        " signal",
        r"Received (?:Signals\.)?(?P<signal>\w{1,10}) death signal",
        r"SignalException: Process # got signal: (?P<signal>#)",
    ),
    *_signs("restart", "attempts left", r"attempts left; will restart worker group"),
    *_signs("cancelled", "CANCELLED", r"CANCELLED AT \S+(?: DUE TO (?P<why>[A-Z ]{1,20}[A-Z]))?"),
    *_signs("oom-kill", "kill", r"Detected # oom[-_]kill events?|oom-kill:constraint"),
    *_signs("oom-kill", "Killed", r"OOMKilled|[Oo]ut of memory: Killed process #"),
    *_signs("oom-kill", "srun: error", r"tasks? [\d,-]{1,40}: Out Of Memory"),
]

# Source lines of a traceback: often all that an excerpt or an interleaving leaves of it.
_CALLS = [
    *_signs("call", "pg.", r"pg\.(?P<op>broadcast|all\w+|barrier|reduce\w*)\("),
]

SIGNS = (*_NCCL, *_GLOO, *_STORE, *_MISMATCHES, *_LAUNCHERS, *_CALLS)
