"""What the benchmarks share. They run their jobs with the tests' harness."""

import os
import platform
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

import taps
from jobs import Job, free_port, run

__all__ = ["Job", "free_port", "hardware", "run", "spread", "taps"]

# A tap that the user has built must not change what a benchmark measures. Ranks import this too.
os.environ.setdefault("SAFE_DIST_TAP", "python")


def spread(values, unit="x", digits=3):
    """The median, with the middle half of the values."""
    low, middle, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f}, n={len(values)})"


def hardware():
    import torch

    info = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in info if "model name" in line), platform.machine())
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"{model}, {os.cpu_count()} cores, {versions}"
