"""These patterns match what NCCL and torch's watchdog print."""

from .pattern import patterns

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

NCCL = [
    *patterns(
        "nccl-timeout",
        "imeout",
        rf"\[Rank (?P<member>#)\] (?:Watchdog c|C)aught collective operation timeout:? ?"
        rf"(?:{_WORK})?",
        rf"\[Rank (?P<member>#)\] Work {_WORK} timed out in blocking wait",
    ),
    *patterns("bare-timeout", "imeout", r"(?<!\] )Watchdog caught collective operation timeout: "),
    *patterns("bare-timeout", "imed out", r"RuntimeError: Operation timed out!"),
    *patterns(
        "desync",
        "didn't join",
        r"\[(?P<absent>#(?:, #){0,400})\] finished collective .#, but didn't join collective",
    ),
    *patterns(
        "nccl-status",
        "ast enqueued",
        _GROUP + r"(?:Exception \(either[^:]{0,60}|Timeout at NCCL work|failure detected by"
        r"[^:]{0,60}): (?P<seq>#)\b",
    ),
    *patterns(
        "nccl-status",
        "terminated with",
        _GROUP + r"\w+ \w+ watchdog thread terminated with exception: .{0,80}?SeqNum=(?P<seq>#),",
    ),
    *patterns(
        "dump-signal",
        "ast enqueued",
        _GROUP + r"Received a .{0,200}?Last enqueued NCCL work: (?P<enqueued>-?#), "
        r"last completed NCCL work: (?P<completed>-?#)[.,]",
    ),
    *patterns(
        "watchdog-stuck",
        "ProcessGroupNCCL",
        _GROUP + r"(?:ProcessGroupNCCL's watchdog got stuck|Heartbeat monitor timed out)",
    ),
    *patterns(
        "nccl-error",
        "NCCL error",
        r"NCCL error(?: in: \S{1,300},|:) (?P<what>invalid usage|invalid argument|internal error"
        r"|unhandled \w+ error|remote process exited)",
    ),
    *patterns(
        "nccl-error",
        "nccl",
        r"nccl(?P<code>InvalidUsage|InvalidArgument|(?:Internal|System|UnhandledCuda|Remote)Error):",
    ),
    *patterns("nccl-aborted", "Error", r"NCCL communicator was aborted"),
    *patterns("nccl-detail", "NCCL WARN", r"NCCL WARN (?P<text>.{1,200})"),
    *patterns(
        "duplicate-gpu",
        "Duplicate GPU",
        r"Duplicate GPU detected ?: rank (?P<a>#) and rank (?P<b>#) both on CUDA device",
    ),
    *patterns(
        "no-nccl-id",
        "nccl",
        r"\[(?P<member>#)\] is setting up NCCL communicator and retr\w+ ncclUniqueId"
        r"(?:.{0,80}? by key '(?P<key>[^']{0,40})'.{0,80}? got \w+: (?P<why>.{0,60}))?",
    ),
    *patterns("group-size", "nranks", r" nranks (?P<size>#) "),
    *patterns(
        "cuda-error",
        "CUDA error",
        r"(?:terminated with exception:|what\(\): ) (?P<text>CUDA error: .{1,120})",
    ),
]
