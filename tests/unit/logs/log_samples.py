"""Builders of made-up logs in the formats that torch and its launchers print."""

TORCH = "/env/lib/python3.11/site-packages/torch"
PEER_CLOSED = (
    "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:9"
)
GLOO_TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] "
    "Timed out waiting 60000ms for recv operation to complete"
)
ALL_REDUCE = (f"{TORCH}/distributed/distributed_c10d.py", 3252, "all_reduce")
DDP_INIT = (f"{TORCH}/nn/parallel/distributed.py", 800, "__init__")


def watchdog(rank, seq=70, op="ALLREDUCE", size=512, member=None, guid="0(default_pg)", day=14):
    """The two lines of torch 2.6 and later."""
    member = rank if member is None else member
    stamp = f"[rank{rank}]:[E3{day} 09:10:00.123456789 ProcessGroupNCCL.cpp:629]"
    return (
        f"{stamp} [Rank {member}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={size}, NumelOut={size}, "
        "Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
        f"{stamp} [PG ID {guid[0]} PG GUID {guid} Rank {member}]  failure detected by watchdog at "
        f"work sequence id: {seq} PG status: last enqueued work: {seq}, last completed work: 1\n"
    )


def watchdogs(ranks, **call):
    return "".join(watchdog(rank, **call) for rank in ranks)


def old_watchdog(rank, fields="OpType=ALLREDUCE"):
    return (
        f"[E ProcessGroupNCCL.cpp:566] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL({fields}, Timeout(ms)=1800000) ran for 1800321 milliseconds before timing out.\n"
    )


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E314 09:10:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from  rank 1 and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}.This is most likely caused by incorrect usages\n"
    )


def traceback(error, rank=None, inner=None, line=40):
    lines = ["Traceback (most recent call last):"]
    for path, number, function in [("/job/train.py", line, "step"), *([inner] if inner else [])]:
        lines += [f'  File "{path}", line {number}, in {function}', "    work()"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "".join(f"{prefix}{text}\n" for text in [*lines, error])


def torchrun(rank, code, stopped=0, time="09:10:05"):
    warnings = "".join(
        f"WARNING:torch.distributed.elastic:Sending process {900 + n} closing signal SIGTERM\n"
        for n in range(stopped)
    )
    return (
        f"{warnings}ERROR:torch.distributed.elastic:failed (exitcode: {code}) "
        f"local_rank: {rank % 8} (pid: 77) of binary: python\n"
        "Traceback (most recent call last):\n"
        f'  File "{TORCH}/distributed/run.py", line 700, in run\n'
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
        "Root Cause (first observed failure):\n[0]:\n"
        f"  time      : 2025-03-14_{time}\n  host      : gpu-7\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {code} (pid: 77)\n"
    )
