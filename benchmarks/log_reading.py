"""Time and peak memory of reading a log, as ratios to a plain log of the base size.

    python benchmarks/log_reading.py [BASE_MEGABYTES]

Each log is generated into the pipe of a fresh reader, so nothing is written to disk. Time is the
reader's CPU time and memory its peak resident size, the interpreter included.
"""

import subprocess
import sys

from safe_dist._explain.logs.scan import CUES

READER = """
import resource, time
from safe_dist._explain.logs import read_logs
start = time.process_time()
assert read_logs(["-"]).victims == {1}
print(time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
TRAINING = b"2025-03-14 09:00:00 INFO epoch 3 step 1200/9000 loss 0.4312 lr 0.0003 memory 7012\n"
BAR = b"[=====>    ] 1200/9000, 137.6 task/s, elapsed: 81s "
NOISY = b"2025-03-14 09:00:00 WARNING upload failed with TimeoutError, will try again in 5 s\n"
# Every pattern is tried on this line, which has all the cues and long runs for it to backtrack on.
HOSTILE = " ".join([*CUES, "[Rank 1] " * 50, "a.1" * 300, "1" * 900, "\n"]).encode()
FAILURE = (
    b"[rank1]:[E314 09:10:00.1 ProcessGroupNCCL.cpp:629] [Rank 1] Watchdog caught collective "
    b"operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600001\n"
)
MEGABYTE = 1_000_000


def measure(filler: bytes, megabytes: int) -> tuple[float, float]:
    chunk = filler * (MEGABYTE // len(filler))
    command = [sys.executable, "-c", READER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdin is not None
        for _ in range(megabytes):
            reader.stdin.write(chunk)
        seconds, peak = reader.communicate(FAILURE)[0].split()
    return float(seconds), float(peak)


def main() -> None:
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    base_seconds, base_peak = measure(TRAINING, size)
    print(f"base: {size} MB of training lines, {base_seconds:.1f} s, ru_maxrss {base_peak:.0f}")
    for name, filler, megabytes in (
        ("of training lines", TRAINING, 10 * size),
        ("in one line", BAR, size),
        ("with an error's name in every line", NOISY, size // 10),
        ("of long lines with every cue", HOSTILE, size // 10),
        ("in one line with every cue", HOSTILE.replace(b"\n", b" "), size),
    ):
        seconds, peak = measure(filler, megabytes)
        ratios = f"time {seconds / base_seconds:.2f}x, memory {peak / base_peak:.2f}x"
        print(f"{megabytes} MB {name}: {ratios}")


if __name__ == "__main__":
    main()
