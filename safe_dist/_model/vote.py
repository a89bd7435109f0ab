"""The majority vote by which the rules and the log reader decide which ranks differ."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def sides(items: Iterable[tuple[int, _T]], key: Callable[[_T], Hashable]) -> list[dict[int, _T]]:
    """Group `(rank, item)` pairs into sides with an equal `key(item)`, smallest side first."""
    by_key: dict[Hashable, dict[int, _T]] = defaultdict(dict)
    for rank, item in items:
        by_key[key(item)][rank] = item
    return sorted(by_key.values(), key=lambda side: (len(side), min(side)))


def first(side: dict[int, _T]) -> _T:
    """Return the item of a side's lowest rank."""
    return side[min(side)]


def minority(parties: Iterable[Collection[int]]) -> tuple[int, ...]:
    """Return the ranks outside the largest side, or none if two sides tie for the largest."""
    *smaller, largest = sorted(parties, key=len)
    if smaller and len(smaller[-1]) == len(largest):
        return ()
    return tuple(sorted(rank for party in smaller for rank in party))
