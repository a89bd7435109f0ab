"""Find the latest whole rescue among the folders of all machines."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safe_dist._model.ranks import name_ranks
from safe_dist._rank.rescue import folder, ranks
from safe_dist._rank.rescue.folder import Manifest, UnusableError


class Survey(NamedTuple):
    """What all ranks know of the earlier attempts."""

    attempt: str
    """The name for this attempt."""
    saves: dict[str, list[Manifest]]
    """By attempt, the latest first."""
    damage: dict[str, str]


def _merge(reports: list[Any]) -> tuple[Any, ...]:
    saves: dict[str, dict[str, Any]] = defaultdict(dict)
    damage = {}
    for found, problems in reports:
        damage.update(problems)
        for attempt, manifests in found.items():
            for name, fields in manifests.items():
                saves[attempt].setdefault(name, fields)
            saves.setdefault(attempt, {})
    return folder.next_attempt(saves), dict(saves), damage


def survey(root: Path, *, leads: bool) -> Survey:
    """Return the attempts that any rank sees. Every rank must call this."""
    found: dict[str, Any] = {}
    damage = {}
    for attempt in folder.attempts(root) if leads else ():
        found[attempt] = {}
        try:
            found[attempt] = {one.name: tuple(one) for one in folder.manifests(root / attempt)}
        except UnusableError as error:
            damage[attempt] = str(error)
    name, saves, damage = ranks.agree((found, damage), _merge)
    latest_first = sorted(saves, key=folder.number_of, reverse=True)
    return Survey(
        name, {a: [Manifest(*m) for m in saves[a].values()] for a in latest_first}, damage
    )


def own_save(attempt: Path, manifest: Manifest) -> Manifest:
    """Return the same save as this machine made it, if it made one, which needs no copying."""
    return next(iter(folder.manifests(attempt, f"{manifest.name}.json")), manifest)


class IncompleteError(Exception):
    """An attempt's saves do not add up to a checkpoint. The message says what they lack."""


def whole_set(saves: list[Manifest]) -> tuple[list[Manifest], list[int]]:
    """Return one save for each shard, all with the same weights, and the boundaries they share."""
    problem = ""
    for updates in sorted({save.updates for save in saves}, reverse=True):
        same = sorted((save for save in saves if save.updates == updates), key=lambda s: s.reach)
        best = list({save.ranks: save for save in same}.values())
        lacking = set(range(best[0].world)).difference(*(save.members for save in best))
        shared = [n for n in best[0].boundaries if all(n in save.boundaries for save in best)]
        if shared and not lacking:
            return best, shared
        what = f"no survivor saved the shard of {name_ranks(lacking)} at that step"
        problem = problem or (what if lacking else "its shards are from different steps")
    raise IncompleteError(problem)
