"""This module holds the words that reports share."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from safe_dist._diagnose.job import Group, Job, Waiter
from safe_dist._model.calls import NONE, Frame, Operation, Record, Site
from safe_dist._model.durations import spell
from safe_dist._model.finding import Entry
from safe_dist._model.places import place
from safe_dist._model.ranks import headcount, name_ranks
from safe_dist._model.snapshot import Snapshot, Stack
from safe_dist._model.vote import first, sides

_T = TypeVar("_T")
_SIDES_SHOWN = 4

VIA = {
    "ddp-init": "building DistributedDataParallel",
    "ddp-buffers": "DDP's buffer sync",
    "ddp-forward": "DDP's forward pass",
    "ddp-backward": "DDP's gradient sync in backward",
    "ddp-join": "DDP's join()",
    "fsdp": "FSDP's parameter gathering",
    "fsdp-backward": "FSDP in backward",
    "state-dict": "a sharded state_dict",
    "full-tensor": "a DTensor's full_tensor()",
    "sync-batch-norm": "SyncBatchNorm",
    "dtensor": "a DTensor operation",
    "compiled": "compiled code",
    "backward": "in backward",
}
_SAME_CALL = re.compile(r"i?(send|recv)$|all_gather_(single|into)|reduce_scatter|all_to_all")


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def have(ranks: Iterable[int]) -> str:
    return "has" if headcount(ranks) == 1 else "have"


def numbers(values: Sequence[int]) -> str:
    return f"[{', '.join(map(str, values[:8]))}{', ...' if len(values) > 8 else ''}]"


def frames_of(site: Site | None) -> tuple[Frame, ...]:
    """The user's frames come first, so that a framework's never crowd them out."""
    return site.frames + site.inner if site else ()


def lines_of(site: Site) -> tuple[tuple[str, int], ...]:
    """These identify a site, even on machines that keep the code in different folders."""
    return tuple((frame.function, frame.line) for frame in site.inner + site.frames)


def tensor(operation: Operation) -> str:
    if operation.sends:
        sends = numbers(operation.sends)
        receives = numbers(operation.receives)
        return f"{operation.dtype}, sending {sends} and expecting {receives} elements"
    if operation.parts:
        return f"{operation.dtype} in parts of {numbers(operation.parts)}"
    return operation.dtype and f"{operation.dtype}{numbers(operation.shape)}"


def arguments(operation: Operation) -> str:
    words = [operation.name, tensor(operation)]
    if operation.reduce:
        words.append(f"({operation.reduce})")
    other = operation.peer if operation.is_message else operation.root
    if other != NONE or operation.is_message:
        direction = "from" if operation.name in ("broadcast", "scatter", "recv") else "to"
        words.append(f"{direction} {'any rank' if other == NONE else f'rank {other}'}")
    if operation.tag:
        words.append(f"with tag {operation.tag}")
    return " ".join(filter(None, words))


def is_ddp_model_check(record: Record) -> bool:
    return record.operation.name == "check_model" and record.site.via == "ddp-init"


def call_name(record: Record) -> str:
    """The user knows the call by this name."""
    api = record.site.api
    if is_ddp_model_check(record):
        return "DistributedDataParallel()"
    return api if api and not record.site.via else record.operation.name


def describe(record: Record) -> str:
    site = record.site
    words = [arguments(record.operation)]
    if site.via in VIA:
        words.append(VIA[site.via])
    elif site.api and site.api != record.operation.name and not _SAME_CALL.match(site.api):
        words.append(f"in {site.api}")
    if record.serves:
        words.append(f"for {record.serves}")
    if site.framework:
        same = site.entry_point.framework == site.issuer.framework
        words.append(f"in {site.called if same else site.framework}")
    if site.thread:
        words.append(f"on thread {site.thread!r}")
    return ", ".join(words)


def position_in(group: Group, record: Record) -> str:
    if record.operation.is_message:
        return f"a message in {group}"
    if record.position == 0:
        return f"the creation of {group}"
    return f"collective #{record.position} of {group}"


def who(job: Job, ranks: Sequence[int]) -> str:
    snapshot = job.ranks.get(ranks[0])
    details = []
    if snapshot and snapshot.host and headcount(ranks) == 1:
        details.append(f"{snapshot.host}, pid {snapshot.pid}")
    if snapshot and snapshot.note:
        details.append(snapshot.note)
    return name_ranks(ranks) + (f" ({'; '.join(details)})" if details else "")


def entries(
    parties: Sequence[dict[int, _T]], entry: Callable[[list[int], _T], Entry]
) -> tuple[Entry, ...]:
    """The smallest sides and the largest get an entry each, so that all fit one screen."""
    hidden = parties[_SIDES_SHOWN - 1 : -1]
    shown = [*parties[: _SIDES_SHOWN - 1], parties[-1]] if hidden else parties
    result = [entry(sorted(side), first(side)) for side in shown]
    if hidden:
        result.append(Entry(f"not shown: {name_ranks(r for side in hidden for r in side)}"))
    return tuple(result)


def call_entries(job: Job, records: dict[int, Record]) -> tuple[Entry, ...]:
    def entry(ranks: list[int], record: Record) -> Entry:
        return Entry(f"{who(job, ranks)}: {describe(record)}", frames_of(record.site))

    return entries(
        sides(records.items(), lambda r: (r.operation, r.serves, lines_of(r.site))), entry
    )


def waiter_sides(waiters: Iterable[Waiter]) -> list[dict[int, Waiter]]:
    def key(waiter: Waiter) -> Hashable:
        record = waiter.wait.record
        return waiter.need, record.operation.name, lines_of(record.site)

    return sides(((waiter.rank, waiter) for waiter in waiters), key)


def waiter_entries(job: Job, waiters: Iterable[Waiter]) -> tuple[Entry, ...]:
    def entry(ranks: list[int], waiter: Waiter) -> Entry:
        wait = waiter.wait
        need = waiter.need
        words = [describe(wait.record)]
        if need.group.label != "default":
            words.append(f"on {need.group}")
        if wait.failed:
            words.append(f"which failed ({wait.error})" if wait.error else "which failed")
        elif need.missing:
            words.append(f"waiting for {'one of ' * need.any_one}{name_ranks(need.missing)}")
        return Entry(f"{who(job, ranks)}: {', '.join(words)}", frames_of(wait.record.site))

    return entries(waiter_sides(waiters), entry)


def _loading(stack: Stack) -> str:
    return f", loading {stack.loading}" if stack.loading else ""


def whereabouts(job: Job, ranks: Iterable[int], heading: Callable[[int], str]) -> tuple[Entry, ...]:
    """The entries show the ranks' stacks, and those of the threads and workers they wait for."""

    def stacks(rank: int) -> Hashable:
        found = job.ranks[rank].stacks if rank in job.ranks else ()
        return job.heard(rank), found[0].frames if found else ()

    def entry(members: list[int], rank: int) -> Entry:
        found = job.ranks[rank].stacks if rank in job.ranks else ()
        inside = f", inside {found[0].inside}" if found and found[0].inside else ""
        text = f"{who(job, members)}: {heading(rank)}{inside}{_loading(found[0]) if found else ''}"
        return Entry(text, found[0].frames if found else ())

    parties = sides(((rank, rank) for rank in ranks), stacks)
    result = entries(parties, entry)
    if parties and (example := job.ranks.get(min(parties[0]))):
        others = tuple(
            Entry(
                f"rank {example.rank}'s {stack.owner}{_loading(stack)}"
                + (f": inside {stack.inside}" if stack.inside else ":"),
                stack.frames,
            )
            for stack in example.stacks[1:4]
        )
        result = result[:1] + others + result[1:]
    return result


def activity(snapshot: Snapshot) -> str:
    if snapshot.paused:
        return "in a debugger"
    working = "making progress" if snapshot.idle < 2 else f"no progress for {spell(snapshot.idle)}"
    if snapshot.section:
        return f"{working}, in section {snapshot.section!r} (allowed {spell(snapshot.allowance)})"
    return working


def last_seen(snapshot: Snapshot | None) -> str:
    frames = snapshot.stacks[0].frames if snapshot and snapshot.stacks else ()
    return f" at {place(frames[0])}" if frames else ""
