"""Made-up Flight Recorder dumps, laid out as NCCL's recorder writes them."""

import json
import pickle
from collections import Counter
from pathlib import Path

START = 1_700_000_000
TORCH = "/opt/env/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py"
PYTHON = "/opt/env/lib/python3.12/contextlib.py"


class Recorder:
    """One rank's recorder. Its clock goes on by 10 ms with each call."""

    def __init__(self, rank, world, groups=None, *, version="2.10", start=START):
        self.rank = rank
        self.groups = {"0": list(range(world))}
        self.groups |= {name: ranks for name, ranks in (groups or {}).items() if rank in ranks}
        self.version = version
        self.now = start * 10**9
        self.collectives = Counter()
        self.batches = Counter()
        self.entries = []

    def _entry(self, title, sizes, group, state, line):
        self.now += 10**7
        stack = [("??", 0), (TORCH, 2500), (PYTHON, 81), ("train.py", line)]
        self.entries.append(
            {
                "frames": [
                    {"name": "f" * (f != TORCH), "filename": f, "line": n} for f, n in stack
                ],
                "record_id": len(self.entries),
                "pg_id": list(self.groups).index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": self.collectives[group],
                "p2p_seq_id": self.batches[group],
                "profiling_name": f"nccl:{title}",
                "time_created_ns": self.now,
                "input_sizes": sizes,
                "input_dtypes": ["Float"] * len(sizes),
                "output_sizes": sizes,
                "output_dtypes": ["Float"] * len(sizes),
                "state": state,
                "time_discovered_completed_ns": self.now + 10**6 if state == "completed" else None,
                "retired": state == "completed",
                **({} if self.version == "2.1" else {"timeout_ms": 600_000}),
            }
        )

    def call(self, name="all_reduce", size=4, *, group="0", state="completed", line=10, times=1):
        for _ in range(times):
            self.collectives[group] += 1
            self._entry(name, [[size]], group, state, line)
        return self

    def hang(self, name="all_reduce", size=4, *, state="scheduled", **options):
        return self.call(name, size, state=state, line=20, **options)

    def _title(self, direction, peer, group):
        me, other = map(self.groups[group].index, (self.rank, peer))
        return f"{direction} {me}{'->' if direction == 'send' else '<-'}{other}"

    def message(self, direction, peer, size=4, *, group="0", state="completed", times=1):
        for _ in range(times):
            self.batches[group] += 1
            self._entry(self._title(direction, peer, group), [[size]], group, state, 30)
        return self

    def batch(self, *messages, state="completed", times=1):
        for _ in range(times):
            (self.collectives if self.version == "2.1" else self.batches)["0"] += 1
            for direction, peer in messages:
                self._entry(self._title(direction, peer, "0"), [[4]], "0", "scheduled", 40)
            self._entry("coalesced", [], "0", state, 40)
        return self

    def dump(self, last=None, only_active=False):
        entries = self.entries[-last:] if last else self.entries
        finished = [e["collective_seq_id"] for e in self.entries if e["retired"]]
        return {
            "version": self.version,
            "pg_config": {
                name: {
                    "name": name,
                    "desc": "undefined" if int(name) else "default_pg",
                    "ranks": str(ranks),
                }
                for name, ranks in self.groups.items()
            },
            "pg_status": {
                "0": {
                    "last_enqueued_collective": self.collectives["0"],
                    "last_completed_collective": max(finished, default=-1),
                }
            },
            "entries": [e for e in entries if not (only_active and e["retired"])],
        }


def trained(world, groups=None, steps=5, **options):
    return [Recorder(rank, world, groups, **options).call(times=steps) for rank in range(world)]


def absent(world, culprit, **options):
    ranks = trained(world, **options)
    return [one if one.rank == culprit else one.hang() for one in ranks]


def written(recorders, folder="dumps", name="nccl_trace_rank_{}", protocol=2, **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for recorder in recorders:
        data = recorder.dump(**options)
        if protocol:
            content = pickle.dumps(data, protocol)
        else:
            entries = [{k: v for k, v in e.items() if k != "frames"} for e in data["entries"]]
            content = json.dumps({**data, "entries": entries}, sort_keys=True).encode()
        Path(folder, name.format(recorder.rank)).write_bytes(content)
    return folder
