"""What safe_dist.pth adds to the start of an interpreter.

    python benchmarks/startup_line.py

The line is timed inside fresh interpreters, where it runs as `site` would run it: the
difference between two whole starts would be lost in their noise.
"""

import os
import platform
import statistics
import subprocess
import sys
from pathlib import Path

RUNS = 200
INTEGRATIONS = Path(__file__).resolve().parents[1] / "integrations"
PROBE = """
import site, sys, time
sys.path.append(sys.argv[1])
line = open(sys.argv[1] + "/safe_dist.pth").read()
began = time.perf_counter()
exec(line)
took = time.perf_counter() - began
assert "_safe_dist_boot" in sys.modules and "torch" not in sys.modules
print(took * 1000)
"""


def milliseconds(switch: str) -> float:
    command = [sys.executable, "-I", "-S", "-c", PROBE, str(INTEGRATIONS)]
    return float(subprocess.check_output(command, env={**os.environ, "SAFE_DIST": switch}))


def main() -> None:
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {RUNS} interpreters a row")
    milliseconds("")  # Writes the bytecode, as an installer does.
    for switch in ("", "1", "0"):
        times = [milliseconds(switch) for _ in range(RUNS)]
        median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        print(f"SAFE_DIST={switch:1}  median {median:.2f} ms, 95th percentile {slow:.2f} ms")


if __name__ == "__main__":
    main()
