"""All ranks make these decisions and checks together."""

import argparse
import ctypes
import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
import torch.distributed as dist

from safe_dist._diagnose.wording.guards import value_mismatch
from safe_dist._model.digest import fingerprint
from safe_dist._rank.evidence import plain
from safe_dist._rank.guards.context import fail
from safe_dist._rank.guards.store_collectives import is_alone, is_outside
from safe_dist._rank.torch_api import c10d
from safe_dist._stacks import frames


def _reduce(values: list[int], op: Any, group: Any) -> list[int]:
    tensor = torch.tensor(values, dtype=torch.int64, device=c10d.collective_device(group))
    dist.all_reduce(tensor, op, group)
    return tensor.tolist()


def any_rank(condition: object, group: Any = None) -> bool:
    """Every rank of the group gets True if the condition holds on any. All must call it."""
    if is_outside(group) or is_alone(group):
        return bool(condition)
    return bool(_reduce([bool(condition)], dist.ReduceOp.MAX, group)[0])


def all_ranks(condition: object, group: Any = None) -> bool:
    """Every rank of the group gets True if the condition holds on all. All must call it."""
    if is_outside(group) or is_alone(group):
        return bool(condition)
    return bool(_reduce([bool(condition)], dist.ReduceOp.MIN, group)[0])


def _public(value: Any) -> str:
    """Return what a report may say of a value that holds no others."""
    if isinstance(value, torch.dtype | torch.device):
        return repr(value)
    found = plain.describe(value)
    exact = isinstance(value, float)
    return repr(value) if exact else found.public if found else type(value).__name__


def _canonical(value: Any, leaf: Callable[[Any], str] = repr) -> str:
    """Return one text for equal values, whatever their order in a set, address or device."""
    inner = functools.partial(_canonical, leaf=leaf)
    if isinstance(value, torch.Tensor):
        # A DTensor stands for its whole, of which each rank holds another part.
        whole = getattr(value.detach(), "full_tensor", value.detach)()
        dense = whole.cpu().to_dense()
        if dense.numel() <= 8:
            return f"tensor({dense.tolist()}, {dense.dtype})"
        # The copy is contiguous, and plain whatever the tensor's class.
        raw = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
        content = hashlib.sha256(
            (ctypes.c_char * raw.nbytes).from_address(raw.data_ptr())
        ).hexdigest()
        return f"tensor({list(dense.shape)}, {dense.dtype}, contents {content[:12]})"
    if isinstance(value, Mapping):
        items = sorted(f"{_canonical(key)}: {inner(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(inner, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inner, value)) + "]"
    if hasattr(value, "tolist") and not isinstance(value, type):
        return inner(value.tolist())
    if isinstance(value, functools.partial):
        return "partial" + inner((value.func, value.args, value.keywords))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return inner(vars(value))
    if callable(value) and hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + inner(fields)
    if " at 0x" in repr(value) and not isinstance(value, str | bytes):
        return type(value).__name__ + inner(getattr(value, "__dict__", {}))
    return leaf(value)


def check_same(values: object, group: Any = None) -> None:
    """This raises `DistributedError` unless every rank of the group passes equal values.

    Give a dictionary, so that the report can name what differs. All ranks must call it.
    """
    if is_outside(group) or is_alone(group):
        return
    named = values if isinstance(values, Mapping) else {"the value": values}
    digests = {str(name): fingerprint(_canonical(value)) for name, value in named.items()}
    digest = fingerprint(sorted(digests.items()))
    highest, negated_lowest = _reduce([digest, -digest], dist.ReduceOp.MAX, group)
    if highest == -negated_lowest:
        return
    members = c10d.members(dist.group.WORLD if group is None else group)
    texts = {str(name): _canonical(value, _public)[:200] for name, value in named.items()}
    mine = {name: (digests[name], text) for name, text in texts.items()}
    gathered: list[Any] = [None] * len(members)
    dist.all_gather_object(gathered, mine, group)
    fail(value_mismatch(dict(zip(members, gathered, strict=True)), frames.here()))
