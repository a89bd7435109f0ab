"""What launchers, schedulers, the kernel and safe_dist itself print."""

from .sign import signs

LAUNCHERS = [
    *signs(
        "safe-dist",
        "safe-dist:",
        r"safe-dist: (?P<severity>error|warning)\[(?P<code>[\w-]{1,40})\]: (?P<summary>.{1,300})",
    ),
    *signs("safe-dist-file", " saved: ", r" saved: (?P<path>\S.{0,200}finding[\w-]*\.json)"),
    *signs(
        "exit",
        "exitcode",
        r"failed \(exitcode: (?P<code>-?#)\) local_rank: (?P<local>#) \(pid: (?P<pid>#)\)",
    ),
    *signs(
        "exit",
        "terminated with",
        r"process (?P<local>#) terminated with (?:signal (?P<signal>SIG\w+)|exit code (?P<code>#))",
        r"\[rank: (?P<rank>#)\] Child process with PID # terminated with code (?P<code>-?#)",
    ),
    # torch 1.8's launcher quotes the last command that it started, not the one that failed.
    *signs(
        "exit",
        "Error",
        r"--local_rank=#'.{0,1000}?\]' (?:died with <Signals\.(?P<signal>SIG\w{1,10})"
        r"|returned non-zero exit status (?P<code>#))",
    ),
    *signs("exit", "return code", r"exits with return code = (?P<code>-?#)"),
    *signs(
        "exit",
        " signal",
        r"process rank (?P<rank>#) with PID # on node (?P<host>\S{1,80}) exited on signal "
        r"(?P<signal>#)",
    ),
    *signs(
        "task-exit",
        "srun: error",
        r"srun: error: (?P<host>\S{1,80}): tasks? (?P<task>[\d,-]{1,40}): "
        r"(?:Exited with exit code (?P<code>#)|(?P<signal>Killed|Segmentation|Bus error|Aborted))",
    ),
    *signs("root-cause", "Root Cause", r"Root Cause \(first observed failure\)|Root Cause:"),
    *signs("terminated", " signal", r"Sending process (?P<pid>#) closing signal"),
    *signs("forced", "forcefully", r"Unable to shutdown process (?P<pid>#) via"),
    *signs(
        "launcher-signal",
        " signal",
        r"Received (?:Signals\.)?(?P<signal>\w{1,10}) death signal",
        r"SignalException: Process # got signal: (?P<signal>#)",
    ),
    *signs("restart", "attempts left", r"attempts left; will restart worker group"),
    *signs("cancelled", "CANCELLED", r"CANCELLED AT \S+(?: DUE TO (?P<why>[A-Z ]{1,20}[A-Z]))?"),
    *signs("oom-kill", "kill", r"Detected # oom[-_]kill events?|oom-kill:constraint"),
    *signs("oom-kill", "Killed", r"OOMKilled|[Oo]ut of memory: Killed process #"),
    *signs("oom-kill", "srun: error", r"tasks? [\d,-]{1,40}: Out Of Memory"),
]
