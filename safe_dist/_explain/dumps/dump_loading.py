"""Load one job's Flight Recorder dumps. A file that is refused becomes a note."""

import multiprocessing
import os
import signal
from collections import defaultdict
from functools import partial
from pathlib import Path

from safe_dist._explain.dumps import assembly
from safe_dist._explain.dumps.dump import MAX_WORLD_SIZE, Dump, read_dump
from safe_dist._explain.dumps.dump_search import read_unpacked, split_name
from safe_dist._explain.dumps.dumped_run import DumpedRun
from safe_dist._explain.runs.loading import Run, cannot_read
from safe_dist._explain.trust import require_file, require_size
from safe_dist._model.codec import UnreadableError

MAX_DUMP_BYTES = 128 << 20
_MAX_TOTAL_CALLS = 500_000
_MIN_CALLS_PER_DUMP = 256
_MIN_DUMPS_FOR_POOL = 16
_MAX_WORKERS = 8
_NO_CALLS_MESSAGE = (
    "the dumps hold no call; torch's recorder was off, or does not serve this backend. "
    "Set TORCH_FR_BUFFER_SIZE=2000, or TORCH_NCCL_TRACE_BUFFER_SIZE on older torch"
)


def _read(path: Path, finished_calls: int) -> Dump:
    """Read a dump, keeping its unfinished calls and the last `finished_calls` others."""
    require_file(path, MAX_DUMP_BYTES)
    if not split_name(path)[1]:
        raise UnreadableError(
            "a dump's name must end in its rank, as in trace_rank_3 or rank3.json"
        )
    content = read_unpacked(path, MAX_DUMP_BYTES + 1)
    require_size(len(content), MAX_DUMP_BYTES)
    dump = read_dump(content, path.stat().st_mtime)
    older = [call for call in dump.calls if call.ended][:-finished_calls]
    if not older:
        return dump
    kept = [call for call in dump.calls if not call.ended or call.serial > older[-1].serial]
    return dump._replace(calls=kept, whole=False)


def _dump_or_problem(path: Path, finished_calls: int) -> Dump | str:
    """Return the dump, or a message that says why it cannot be read."""
    try:
        return _read(path, finished_calls)
    except (OSError, UnreadableError) as error:
        return cannot_read(path, error)


def _read_all(paths: list[Path]) -> list[Dump | str]:
    """Read the dumps in order, in a process pool if there are many."""
    read = partial(
        _dump_or_problem, finished_calls=max(_MAX_TOTAL_CALLS // len(paths), _MIN_CALLS_PER_DUMP)
    )
    if len(paths) < _MIN_DUMPS_FOR_POOL:
        return list(map(read, paths))
    workers = min(os.cpu_count() or 1, _MAX_WORKERS)
    # Ctrl-C is this process's to handle, and it ends the pool.
    with multiprocessing.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        return pool.map(read, paths)


def _ranks_from_names(dumps: dict[Path, Dump]) -> dict[Path, int]:
    """Return each dump's rank, from the digits in its file name.

    A prefix can itself end in digits, such as a job's number. Common leading digits are dropped
    until every rank fits the world size.
    """
    digits = {path: split_name(path)[1] for path in dumps}
    for cut in range(min(map(len, digits.values()))):
        if len({number[:cut] for number in digits.values()}) > 1:
            break
        ranks = {path: int(number[cut:]) for path, number in digits.items()}
        if all(rank < (dumps[path].world or MAX_WORLD_SIZE) for path, rank in ranks.items()):
            return ranks
    return {path: int(number) for path, number in digits.items()}


def _preference(dump: Dump) -> tuple[float, bool]:
    """Return a sort key for one rank's dumps: the later wins, then the one with stacks."""
    last = max((call.started for call in dump.calls), default=0.0)
    return last, any(call.site.frames for call in dump.calls)


def load_dumps(name: str, paths: list[Path]) -> Run:
    """Load the dumps of one job as a run, leaving out those of earlier runs."""
    families: dict[tuple[Path, str], dict[Path, Dump]] = defaultdict(dict)
    problems = []
    for path, dump in zip(paths, _read_all(paths), strict=True):
        if isinstance(dump, str):
            problems.append(dump)
        else:
            families[path.parent, split_name(path)[0]][path] = dump
    dumps: dict[int, Dump] = {}
    for family in families.values():
        for path, rank in _ranks_from_names(family).items():
            if rank >= MAX_WORLD_SIZE:
                problems.append(f"cannot read {path}: its name does not end in a rank")
            else:
                dumps[rank] = max(dumps.get(rank, family[path]), family[path], key=_preference)
    if not any(dump.calls for dump in dumps.values()):
        return Run(name, [], DumpedRun(()), [*problems, _NO_CALLS_MESSAGE] if dumps else problems)
    earlier = assembly.stale_ranks(dumps)
    current = {rank: dump for rank, dump in dumps.items() if rank not in earlier}
    return Run(name, [], DumpedRun(assembly.snapshots(current, name), earlier), problems)
