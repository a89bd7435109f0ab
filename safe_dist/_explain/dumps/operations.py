"""Turn the recorder's names, sizes and dtypes into operations that can be compared."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from safe_dist._model.calls import NONE, Operation

COALESCED = "coalesced"
_MAX_PARTS = 64
_MESSAGE_TITLE = re.compile(r"(send|recv) \d{1,9}(?:->|<-)(\d{1,9})")
# The keys have no underscores, which backends and releases place differently.
_OPERATION_NAMES = {
    "allreduce": "all_reduce",
    "allreducebarrier": "barrier",
    "allgather": "all_gather",
    "allgatherbase": "all_gather_into_tensor",
    "allgatherintotensor": "all_gather_into_tensor",
    "allgathersingle": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter",
    "reducescatterbase": "reduce_scatter_tensor",
    "reducescattertensor": "reduce_scatter_tensor",
    "reducescattersingle": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoallbase": "all_to_all",
    "alltoallsingle": "all_to_all",
    "broadcastoop": "broadcast",
    "reduceoop": "reduce",
}
_EQUAL_SIZE_FAMILIES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
)
_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """The C++ name, such as `Float`."""


def _with_size(name: str, tensor: Tensor) -> Operation:
    """Return the operation `name` on one tensor, with torch's Python name for its dtype."""
    dtype = _DTYPES.get(tensor.dtype, tensor.dtype.lower())
    return Operation(name, math.prod(tensor.shape), dtype, tensor.shape)


def coalesced_operation(name: str, parts: Sequence[Operation]) -> Operation:
    """Return the coalesced operation that is made of `parts`."""
    counts = tuple(part.numel for part in parts)
    name = "_".join(filter(None, (name, COALESCED)))
    if len(counts) > _MAX_PARTS:
        return Operation(name, sum(counts), parts[0].dtype, (sum(counts),))
    return Operation(name, dtype=parts[0].dtype if parts else "", parts=counts)


def operation(title: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Operation:
    """Return the operation of an entry with a title such as `nccl:all_reduce`.

    A message's peer is left as a group rank.
    """
    title = title.rpartition(":")[2]
    if message := _MESSAGE_TITLE.fullmatch(title):
        sized = _with_size(message[1], [*inputs, *outputs, Tensor((0,), "")][0])
        bits = re.search(r"\d+", sized.dtype)
        return sized._replace(
            peer=int(message[2]), nbytes=sized.numel * (int(bits[0]) if bits else 8) // 8
        )
    bare = title.lower().removesuffix(COALESCED).strip("_")
    plain = Operation(_OPERATION_NAMES.get(bare.replace("_", ""), bare))
    tensors = outputs if plain.family == "reduce_scatter" else inputs
    # ProcessGroupNCCL2 files uneven pieces as one call, in which only their list is alike.
    every_ranks = {"all_gather": outputs, "reduce_scatter": inputs}.get(title, ())
    if len({math.prod(piece.shape) for piece in every_ranks}) > 1:
        tensors = every_ranks
    if plain.name == "scatter":
        # The root alone lists the whole input, and the backends file the piece differently.
        pieces = (tensor for tensor in (*inputs, *outputs) if all(tensor.shape))
        tensors = sorted(pieces, key=lambda tensor: math.prod(tensor.shape))[:1]
    parts = [_with_size(plain.name, tensor) for tensor in tensors]
    if not parts and title.endswith(COALESCED):
        return coalesced_operation(plain.name, ())
    if not parts or plain.name == "barrier":
        return plain
    if plain.family not in _EQUAL_SIZE_FAMILIES:
        return parts[0]._replace(numel=NONE)
    return parts[0] if len(parts) == 1 else coalesced_operation(plain.family, parts)
