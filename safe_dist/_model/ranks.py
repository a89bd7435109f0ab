"""Word sets of ranks, and pack them so that thousands cost a few bytes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

_LARGEST_GROUP = 1 << 22
_RUNS_SHOWN = 8
_WIDTH = 56


def _runs(ranks: Sequence[int]) -> list[range]:
    runs = []
    start = 0
    while start < len(ranks):
        end = start + 1
        step = ranks[end] - ranks[start] if end < len(ranks) else 1
        while step > 0 and end < len(ranks) and ranks[end] - ranks[end - 1] == step:
            end += 1
        if step != 1 and end - start < 4:
            end = start + 1
            step = 1
        runs.append(range(ranks[start], ranks[end - 1] + 1, step))
        start = end
    return runs


def pack(ranks: Sequence[int]) -> str:
    """Return the ranks as a short text that keeps their order, which is that of the group ranks."""
    return ",".join(f"{run.start}:{run.stop}:{run.step}" for run in _runs(ranks))


@lru_cache(maxsize=1 << 14)
def ranges(text: str) -> tuple[range, ...]:
    runs = tuple(range(*map(int, run.split(":", 2))) for run in text.split(",") if run)
    if sum(map(len, runs)) > _LARGEST_GROUP:
        raise ValueError("too many ranks in a group")
    return runs


def size(text: str) -> int:
    return sum(map(len, ranges(text)))


@lru_cache(maxsize=1 << 14)
def unpack(text: str) -> tuple[int, ...]:
    return tuple(chain.from_iterable(ranges(text)))


def list_ranks(ranks: Iterable[int]) -> str:
    """Return a list such as `0-3, 7`, cut short where it would fill a line."""
    runs = _runs(sorted(ranks))
    words: list[str] = []
    for run in runs[:_RUNS_SHOWN]:
        if sum(map(len, words)) > _WIDTH:
            break
        if len(run) == 1:
            words.append(str(run[0]))
        elif run.step == 1:
            words.append(f"{run[0]}-{run[-1]}")
        else:
            words.append(f"{run[0]}, {run[1]}, ..., {run[-1]}")
    hidden = sum(map(len, runs[len(words) :]))
    return ", ".join(words) + (f" and {hidden} more" if hidden else "")


def name_ranks(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {list_ranks(distinct)}"
