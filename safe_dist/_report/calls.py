"""Show the ranks' last calls side by side. Ranks that agree share a column."""

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from safe_dist._diagnose.divergence import Divergence
from safe_dist._diagnose.job import Group, Job
from safe_dist._diagnose.wording.phrases import arguments
from safe_dist._log import printable
from safe_dist._model.calls import Record
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import sides

_CALLS_BEFORE = 7
_CALLS_AFTER = 3
_MAX_COLUMNS = _MAX_GROUPS = 4
_WIDTH_CHARS = 108
MARK = ">"


def one_line(text: str) -> str:
    """Collapse whitespace, and escape control characters."""
    return printable(" ".join(text.split()))


def _cell(record: Record) -> str:
    """Return a table cell with a call's arguments and line."""
    unfinished = "" if record.ended else " (unfinished)"
    return one_line(arguments(record.operation) + at(record.site) + unfinished)


def _table(labels: Sequence[str], columns: dict[int, tuple[str, ...]]) -> list[str]:
    """Return the lines of a table with a row for each label and a column for each side."""
    parties = sides(columns.items(), tuple)
    hidden = parties[_MAX_COLUMNS - 1 : -1]
    shown = sorted([*parties[: _MAX_COLUMNS - 1], parties[-1]] if hidden else parties, key=min)
    cells = [(name_ranks(side), *side[min(side)]) for side in shown]
    widths = [min(max(map(len, column)), _WIDTH_CHARS // len(cells)) for column in cells]
    margin = max(map(len, labels))
    lines = []
    for label, *row in zip(("", *labels), *cells, strict=True):
        wrapped = [
            textwrap.wrap(cell, width, subsequent_indent="  ", break_on_hyphens=False)
            for cell, width in zip(row, widths, strict=True)
        ]
        for index, parts in enumerate(zip_longest(*wrapped, fillvalue="")):
            text = " | ".join(part.ljust(width) for part, width in zip(parts, widths, strict=True))
            lines.append(f"{'' if index else label:<{margin}}  {text}".rstrip())
    if hidden:
        lines.append(f"  not shown: {name_ranks(rank for side in hidden for rank in side)}")
    return lines


def _collectives_table(job: Job, group: Group, mark: Divergence | None) -> list[str]:
    """Return the table of a group's collectives around `mark`, or else its last ones."""
    last = max(state.calls for state in group.states.values())
    centre = mark.position if mark else last
    positions = range(max(1, centre - _CALLS_BEFORE), min(last, centre + _CALLS_AFTER) + 1)
    if not positions:
        return []

    def column(rank: int) -> tuple[str, ...]:
        """Return one rank's cells."""
        # A finished call must not be hidden by its copy among the waits.
        calls = job.collectives(group, rank) | {
            call.position: call
            for call in job.ranks[rank].history
            if call.group == group.name and call.ended and not call.operation.is_message
        }
        made = group.states[rank].calls if job.heard(rank) else last
        return tuple(
            _cell(calls[p]) if p in calls else "(no record)" if p <= made else "(not made)"
            for p in positions
        )

    labels = [f"{MARK if mark and p == centre else ' '} #{p}" for p in positions]
    lines = [one_line(f"collectives of {group}:")]
    lines += _table(labels, {rank: column(rank) for rank in group.states})
    if mark:
        lines.append(f"{MARK} first difference, at #{centre}: {mark.kind}")
    if unseen := set(group.members) - group.states.keys():
        lines.append(f"  no record of this group from {name_ranks(unseen)}")
    return lines


def _messages_table(job: Job) -> list[str]:
    """Return the table of each rank's last sends and receives."""
    columns = {}
    for rank, snapshot in job.ranks.items():
        if last := [call for call in snapshot.history if call.operation.is_message][
            -_CALLS_BEFORE:
        ]:
            columns[rank] = tuple(map(_cell, last))
    if not columns:
        return []
    rows = max(map(len, columns.values()))
    padded = {rank: ("",) * (rows - len(cells)) + cells for rank, cells in columns.items()}
    return ["each rank's last messages, oldest first:", *_table([""] * rows, padded)]


def side_by_side(job: Job, marks: Sequence[Divergence]) -> str:
    """Return tables of the ranks' last calls: groups with a difference first, then the busiest."""
    chosen: dict[Group, Divergence | None] = {mark.group: mark for mark in marks}
    for group in sorted(
        job.groups.values(), key=lambda g: -max(s.calls for s in g.states.values())
    ):
        if any(state.calls for state in group.states.values()):
            chosen.setdefault(group, None)
    tables = [_collectives_table(job, *item) for item in list(chosen.items())[:_MAX_GROUPS]]
    if len(chosen) > _MAX_GROUPS:
        tables.append([f"not shown: {len(chosen) - _MAX_GROUPS} more of the groups"])
    tables.append(_messages_table(job))
    return "\n\n".join("\n".join(table) for table in tables if table) or "no call is on record"
