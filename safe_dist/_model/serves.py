"""Encode and decode `Record.serves`, which names the module, metric or stage that a call is for.

Journals and traces store the field as one string, so only this module knows its layout.
"""

import re
from collections.abc import Iterable

from safe_dist._model.calls import CHECKPOINT, FSDP_MODULE, METRIC

_ALIAS_SEPARATOR = " = "
_STAGE = re.compile(r"pipeline stage (\d{1,9})")
_MICRO_BATCH = re.compile(r"micro-batch (\d{1,9})")


def encode(kind: str, aliases: Iterable[str]) -> str:
    """Return the field for an object that is known by any of `aliases`, or "" if it has no name."""
    name = _ALIAS_SEPARATOR.join(aliases)
    return f"{kind} {name}" if name else ""


def encode_pipeline_message(stage: object, micro_batch: object, direction: str) -> str:
    """Return the field for a message of one micro-batch's forward or backward pass."""
    return f"pipeline stage {stage}, micro-batch {micro_batch}, {direction}"


def kind_of(serves: str) -> str:
    """Return `FSDP_MODULE`, `METRIC` or `CHECKPOINT`, or "" for anything else."""
    return next((kind for kind in (FSDP_MODULE, METRIC, CHECKPOINT) if serves.startswith(kind)), "")


def aliases_of(serves: str) -> set[str]:
    """Return the object's names. A checkpoint has its folder both as given and as resolved."""
    return set(serves.removeprefix(f"{CHECKPOINT} ").split(_ALIAS_SEPARATOR))


def stages_of(serves: str) -> list[int]:
    """Return the pipeline stages that the field names."""
    return list(map(int, _STAGE.findall(serves)))


def micro_batches_of(serves: str) -> list[int]:
    """Return the micro-batch numbers that the field names."""
    return list(map(int, _MICRO_BATCH.findall(serves)))
