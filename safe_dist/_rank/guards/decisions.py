"""Decisions and checks that all ranks of a group make together."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from safe_dist._model.digest import fingerprint
from safe_dist._rank.guards.canonical import canonical
from safe_dist._rank.guards.context import fail
from safe_dist._rank.guards.store_collectives import is_alone, is_outside
from safe_dist._rank.torch_api import c10d
from safe_dist._stacks import frames

_SHOWN_CHARACTERS = 200


def _all_reduce(values: list[int], op: Any, group: Any) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64, device=c10d.collective_device(group))
    dist.all_reduce(tensor, op, group)
    return tensor.tolist()


def any_rank(condition: object, group: Any = None) -> bool:
    """Return whether the condition holds on any rank of the group. Every rank must call this."""
    if is_outside(group) or is_alone(group):
        return bool(condition)
    return bool(_all_reduce([bool(condition)], dist.ReduceOp.MAX, group)[0])


def all_ranks(condition: object, group: Any = None) -> bool:
    """Return whether the condition holds on all ranks of the group. Every rank must call this."""
    if is_outside(group) or is_alone(group):
        return bool(condition)
    return bool(_all_reduce([bool(condition)], dist.ReduceOp.MIN, group)[0])


def check_same(values: object, group: Any = None) -> None:
    """Raise `DistributedError` unless every rank of the group passes equal values.

    Pass a dictionary, so that the report can name what differs. Every rank must call this.
    """
    if is_outside(group) or is_alone(group):
        return
    named = values if isinstance(values, Mapping) else {"the value": values}
    texts = {str(name): canonical(value) for name, value in named.items()}
    digests = {name: fingerprint(text.exact) for name, text in texts.items()}
    digest = fingerprint(sorted(digests.items()))
    highest, negated_lowest = _all_reduce([digest, -digest], dist.ReduceOp.MAX, group)
    if highest == -negated_lowest:
        return
    from safe_dist._diagnose.wording.guards import value_mismatch

    members = c10d.members(dist.group.WORLD if group is None else group)
    mine = {name: (digests[name], text.public[:_SHOWN_CHARACTERS]) for name, text in texts.items()}
    gathered: list[Any] = [None] * len(members)
    dist.all_gather_object(gathered, mine, group)
    fail(value_mismatch(dict(zip(members, gathered, strict=True)), frames.here()))
