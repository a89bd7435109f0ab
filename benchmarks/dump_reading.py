"""Times `safe-dist explain` on made-up Flight Recorder dumps, against `pickle.loads` alone.

python benchmarks/dump_reading.py
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "harness"))

from made_up_dumps import Recorder, written

CALLS = 2000


def measure(world):
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(world):
            recorder = Recorder(rank, world).call(times=CALLS)
            written([recorder if rank == 1 else recorder.hang()], folder, last=CALLS)
        began = time.perf_counter()
        for path in Path(folder).iterdir():
            pickle.loads(path.read_bytes())
        unsafe = time.perf_counter() - began
        line = [sys.executable, "-m", "safe_dist", "explain", folder]
        with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as command:
            assert "waited for rank 1," in command.stdout.read()
            usage = os.wait4(command.pid, 0)[2]
        seconds = time.perf_counter() - began - unsafe
    print(
        f"{world} ranks: {seconds:.1f} s, {seconds / unsafe:.1f} times pickle.loads alone; "
        f"{usage.ru_maxrss >> 10} MiB"
    )


if __name__ == "__main__":
    for world in (8, 128):
        measure(world)
