"""Find a wait cycle in the order of the ranks' device streams.

Every rank's CPU may have made every call. A call still cannot finish before it has begun on the
ranks that it needs, and there it cannot begin before the calls ahead of it have finished.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from safe_dist._diagnose.job import Job, Need, Waiter
from safe_dist._model.calls import FROM_ROOT, TO_ROOT

_Edge = tuple[Hashable, Hashable]
"""A pair of events, of which the first cannot happen before the second."""


def _end_node(rank: int, serial: int) -> Hashable:
    """Return the graph's node for the end of a call."""
    return "end", rank, serial


def _start_node(waiter: Waiter) -> Hashable:
    """Return the graph's node for the start of a call on its device."""
    return "start", waiter.rank, waiter.wait.serial


def _edges(waiters: list[Waiter]) -> Iterator[_Edge]:
    """Yield the dependencies between the starts and ends of the queued calls.

    An edge is left out wherever NCCL might finish a call early, as it does a small send.
    """
    sides: dict[tuple[Need, int], Waiter] = {}
    sends: dict[Hashable, Waiter] = {}
    for waiter in waiters:
        rank, wait, need = waiter
        yield from ((_start_node(waiter), _end_node(rank, serial)) for serial in wait.behind)
        yield _end_node(rank, wait.serial), _start_node(waiter)
        yield need, _start_node(waiter)
        sides[need, rank] = waiter
        if wait.record.operation.name == "send":
            sends[need.group, rank, wait.record.operation.peer] = waiter
    for rank, wait, need in waiters:
        call = wait.record.operation
        others: list[Waiter | None] = []
        if call.numel == 0 or 0 in call.parts or not need.certain:
            continue
        if call.name == "recv":
            send = sends.get((need.group, call.peer, rank))
            others = [send] if send and send.wait.record.position <= wait.record.position else []
        elif call.receives:
            sources = zip(need.group.members, call.receives, strict=False)
            others = [sides.get((need, source)) for source, count in sources if count]
        elif call.name in FROM_ROOT:
            others = [sides.get((need, call.root))]
        elif call.name != "send" and (call.name not in TO_ROOT or call.root == rank):
            yield _end_node(rank, wait.serial), need
        yield from ((_end_node(rank, wait.serial), _start_node(other)) for other in others if other)


def _without_dead_ends(edges: list[_Edge]) -> list[_Edge]:
    """Return only the edges that lead to a cycle."""
    outgoing = Counter(source for source, _ in edges)
    sources = defaultdict(list)
    for source, target in edges:
        sources[target].append(source)
    ends = [target for target in sources if not outgoing[target]]
    while ends:
        for source in sources[ends.pop()]:
            outgoing[source] -= 1
            if not outgoing[source]:
                ends.append(source)
    return [(source, target) for source, target in edges if outgoing[target]]


def cycle(job: Job) -> list[Waiter]:
    """Return the calls of a cycle, without those that only queue behind it."""
    waiters = [waiter for waiter in job.active if waiter.wait.serial]
    if not any(waiter.wait.behind for waiter in waiters):
        return []
    forwards = _without_dead_ends(list(_edges(waiters)))
    nodes = {node for node, _ in _without_dead_ends([edge[::-1] for edge in forwards])}
    return [waiter for waiter in waiters if _end_node(waiter.rank, waiter.wait.serial) in nodes]
