"""Read an operator's arguments: a quick reader for every call, and `build` for each new kind."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from safe_dist._model.calls import NONE, Operation
from safe_dist._rank.torch_api.dynamo import uncompiled
from safe_dist._rank.trace.groups import GroupTrace

_Arguments = tuple[Any, ...]
_Read = Callable[[_Arguments], tuple[Any, Any]]
"""A reader returns the tensor that stands for the call, and whatever else tells calls apart."""


@uncompiled
def _first(args: _Arguments) -> tuple[Any, Any]:
    return args[0][0], None


@uncompiled
def _bare_first(args: _Arguments) -> tuple[Any, Any]:
    return args[0], None


@uncompiled
def _second(args: _Arguments) -> tuple[Any, Any]:
    return args[1][0], None


@uncompiled
def _bare_second(args: _Arguments) -> tuple[Any, Any]:
    return args[1], None


@uncompiled
def _counts(tensors: list[Any]) -> tuple[int, ...]:
    return tuple([tensor.numel() for tensor in tensors])


@uncompiled
def _all_first(args: _Arguments) -> tuple[Any, Any]:
    return args[0][0], _counts(args[0])


@uncompiled
def _all_second(args: _Arguments) -> tuple[Any, Any]:
    return args[1][0], _counts(args[1])


@uncompiled
def _gathered(args: _Arguments) -> tuple[Any, Any]:
    return args[1][0], _counts(args[0][0])


@uncompiled
def _scattered(args: _Arguments) -> tuple[Any, Any]:
    return args[0][0], _counts(args[1][0])


@uncompiled
def _exchanged(args: _Arguments) -> tuple[Any, Any]:
    return args[1][0], (_counts(args[1]), _counts(args[0]))


@uncompiled
def _split(args: _Arguments) -> tuple[Any, Any]:
    return args[1], (tuple(args[4]), tuple(args[3]), args[0].shape)


class Kind(NamedTuple):
    """How the tap treats one `c10d::` operator."""

    name: str
    read: _Read
    inputs: int = NONE
    """The index of the argument that holds a reduction's inputs."""

    @property
    def cacheable(self) -> bool:
        """Whether the compiled tap takes it. A message is named by its tensor; a barrier blocks."""
        return self.name not in ("send", "recv", "barrier", "monitored_barrier")


KINDS = {
    "allreduce_": Kind("all_reduce", _first, 0),
    "allreduce_coalesced_": Kind("all_reduce_coalesced", _all_first, 0),
    "broadcast_": Kind("broadcast", _first),
    "reduce_": Kind("reduce", _first, 0),
    "allgather_": Kind("all_gather", _gathered),
    "_allgather_base_": Kind("all_gather_into_tensor", _bare_second),
    "allgather_coalesced_": Kind("all_gather_coalesced", _all_second),
    "allgather_into_tensor_coalesced_": Kind("all_gather_coalesced", _all_second),
    "gather_": Kind("gather", _second),
    "gather_into_tensor_": Kind("gather_into_tensor", _bare_second),
    "scatter_": Kind("scatter", _first),
    "reduce_scatter_": Kind("reduce_scatter", _scattered, 1),
    "_reduce_scatter_base_": Kind("reduce_scatter_tensor", _bare_first, 1),
    "reduce_scatter_tensor_coalesced_": Kind("reduce_scatter_coalesced", _all_first, 1),
    "alltoall_": Kind("all_to_all", _exchanged),
    "alltoall_base_": Kind("all_to_all", _split),
    "barrier": Kind("barrier", _bare_first),
    "monitored_barrier_": Kind("monitored_barrier", _bare_first),
    "send": Kind("send", _first),
    "recv_": Kind("recv", _first),
    "recv_any_source_": Kind("recv", _first),
}


def _pieces(splits: tuple[int, ...], shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Return the number of elements that an all-to-all exchanges with each member."""
    if not splits:
        return (math.prod(shape) // size,) * size
    return tuple(rows * math.prod(shape[1:]) for rows in splits)


@uncompiled
def build(
    name: str, trace: GroupTrace, tensor: Any, extra: Any, reduce: str, other: int, tag: int
) -> Operation:
    """Return the `Operation` that ranks compare. `other` is the root's or the peer's group rank."""
    if name.endswith("barrier"):
        return Operation(name)
    shape = tuple(tensor.shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    numel = math.prod(shape)
    operation = Operation(name, numel, f"sparse {dtype}" if tensor.is_sparse else dtype, shape)
    rank = trace.members[other] if 0 <= other < len(trace.members) else NONE
    if operation.is_message:
        # NCCL matches messages in order, whatever their tags.
        tag = 0 if trace.on_device else tag
        return operation._replace(peer=rank, tag=tag, nbytes=numel * tensor.dtype.itemsize)
    if name == "all_to_all":
        sends, receives, *output = extra
        if output:
            size = len(trace.members)
            sends = _pieces(sends, shape, size)
            receives = _pieces(receives, output[0], size)
        return operation._replace(numel=NONE, sends=sends, receives=receives)
    if name.endswith("_coalesced") and len(extra) == 1:
        # Functional collectives wrap a single tensor like this.
        operation = operation._replace(name=name.removesuffix("_coalesced"))
    elif name.endswith("_coalesced") or len(set(extra or ())) > 1:
        operation = operation._replace(numel=NONE, parts=extra)
    return operation._replace(root=rank, reduce=reduce)
