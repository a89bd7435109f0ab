"""Windows' own Python and torch, under Wine. `make test-windows` sets them up and runs this.

Under Wine 8 the ranks connect but no collective finishes, on stock torch either.
"""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
from jobs import free_port

HERE = Path(__file__).resolve().parent
pytestmark = pytest.mark.timeout(400)


class Rank(NamedTuple):
    status: int
    output: str
    ended: float

    def seconds(self):
        return self.ended - float(re.search(r"began ([\d.]+)", self.output)[1])


def job(folder, mode, case):
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "USE_LIBUV": "0",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for a function that Wine lacks.
        "OMP_NUM_THREADS": "1",
        "WINEDEBUG": "-all",
        "PYTHONPATH": f"Z:{HERE.parents[2]}",
    }

    def rank(number):
        done = subprocess.run(
            ["wine", os.environ["WINDOWS_PYTHON"], f"Z:{HERE / 'job.py'}", mode, case],
            env=os.environ | shared | {"RANK": str(number)},
            cwd=folder,
            input="",  # Windows' Python needs pipes for all three streams.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
            check=False,
        )
        return Rank(done.returncode, done.stdout, time.time())

    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(rank, range(2)))
    return ranks, [json.loads(path.read_text()) for path in folder.rglob("finding-*.json")]


def test_a_job_starts_and_ends(tmp_path):
    ranks, findings = job(tmp_path, "safe", "healthy")
    assert ([rank.status for rank in ranks], findings) == ([0, 0], [])
    assert "watching this job" in ranks[0].output
    assert "keep torch's timeout" in ranks[0].output


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("stall", "rank-stalled", "a stuck decoder"),
        ("crash", "rank-crashed", "a bad label"),
        ("mismatch", "collective-mismatch", "barrier"),
    ],
)
def test_a_fault_is_named_and_the_job_ends_no_later_than_on_stock_torch(
    tmp_path, case, code, words
):
    stock, _ = job(tmp_path, "stock", case)
    ranks, findings = job(tmp_path, "safe", case)
    assert [finding["code"] for finding in findings] == [code], ranks[0].output
    assert words in findings[0]["text"]
    assert all(rank.status for rank in ranks)
    ours, theirs = (max(rank.seconds() for rank in both) for both in (ranks, stock))
    print(f"{case}: the job ended after {ours:.1f} s, and on stock torch after {theirs:.1f} s")
    # Where both wait for torch's timeout, a verdict and a last comparison come on top.
    assert ours <= theirs + 3
