"""A limit on unfinished calls that holds while no Python thread in this process can run.

The watchdog keeps pushing a kernel timer back. If it stops, the timer starts `last_resort` in a
process of its own, which reads the journals and decides.
"""

import os
import shlex
import sys
from pathlib import Path

from safe_dist._native.libc import KernelTimer

MARGIN = 3.0
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from safe_dist._stop.backstop_process import main; main(*sys.argv[2:])"
)


def timer_for(journal: Path, report_dir: str, on_error: str) -> KernelTimer:
    home = Path(__file__).resolve().parents[2]
    arguments = [
        sys.executable,
        "-S",
        "-c",
        _PROGRAM,
        str(home),
        str(journal),
        report_dir,
        on_error,
    ]
    return KernelTimer(os.fsencode(shlex.join(arguments)))
