"""Name what a call serves: an FSDP module, a metric, a checkpoint, a micro-batch."""

import os
import re
import sys
from functools import partial
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from safe_dist._model import serves
from safe_dist._model.calls import CHECKPOINT
from safe_dist._rank.patches.integration import Integration
from safe_dist._rank.patches.patching import Function
from safe_dist._rank.torch_api import callers
from safe_dist._rank.torch_api.callers import CALLERS, Caller
from safe_dist._rank.torch_api.dynamo import uncompiled

_MADE_BY_MKDTEMP = re.compile(r"\btmp[a-z0-9_]{8}$")
_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|\?.*")
_MAX_PATH_CHARS = 512
_MAX_MESSAGES = 4096


def caller_of(code: CodeType) -> Caller | None:
    """Return the known library function that has this code, if any."""
    caller = CALLERS.get(code.co_name)
    return caller if caller and code.co_filename.replace("\\", "/").endswith(caller.file) else None


def _name(value: Any) -> str:
    if type(value) is str:
        parts = value.split(".")
        return ".".join(part for part in parts if part not in callers.WRAPPER_NAMES) or "(root)"
    if type(value) in (tuple, list):  # FSDP1's `_fqns` is annotated as a tuple, but is a list.
        return _name(value[0]) if value else ""
    if isinstance(value, dict):
        return ", ".join(sorted(key for key in dict.keys(value) if type(key) is str))
    return "" if value is None else type(value).__name__


def _folder(path: str) -> list[str]:
    """Return a folder as given and as resolved. Ranks that share either spelling agree."""
    # Ray Train has each rank save to a temporary folder of its own, and merges them.
    if _MADE_BY_MKDTEMP.search(path) or "ray" in sys.modules:
        return []
    if "://" in (path := path.removeprefix("file://")):
        return [_URL_SECRETS.sub("", path).rstrip("/")[-_MAX_PATH_CHARS:]]
    spellings = dict.fromkeys((path, os.path.realpath(path)))
    return [spelling[-_MAX_PATH_CHARS:] for spelling in spellings]


def served(frame: FrameType, caller: Caller) -> str:
    """Return the name of what a known library function is working on, from its variables."""
    root, *path = caller.path
    value = frame.f_locals.get(root)
    for name in path:
        value = getattr(value, name, None)
    if caller.kind == CHECKPOINT:
        aliases = _folder(str(value)) if isinstance(value, str | PurePath) else []
    else:
        aliases = [_name(value)[:160]]
    return serves.encode(caller.kind, aliases)


class MicroBatches:
    """The names of a pipeline's messages, by tensor. Only the script's threads use this."""

    def __init__(self) -> None:
        self.by_tensor: dict[int, str] = {}

    def wrap(self, original: Function, direction: str) -> Function:
        """Wrap a stage's method that lists the messages of one micro-batch."""

        @uncompiled
        def get_ops(stage: Any, *args: Any, **kwargs: Any) -> Any:
            operations = original(stage, *args, **kwargs)
            if len(self.by_tensor) > _MAX_MESSAGES:
                self.by_tensor.clear()
            number = next(iter((*args, *kwargs.values())))
            name = serves.encode_pipeline_message(stage.stage_index, number, direction)
            self.by_tensor.update({id(operation.tensor): name for operation in operations})
            return operations

        return get_ops


micro_batches = MicroBatches()

PIPELINE_STAGES = Integration(
    "pipeline stages",
    "torch.distributed.pipelining.stage",
    "The stage and micro-batch of each message",
    {
        f"_PipelineStageBase.get_{short}_{side}_ops": partial(micro_batches.wrap, direction=name)
        for short, name in (("fwd", "forward"), ("bwd", "backward"))
        for side in ("send", "recv")
    },
    hook=lambda _, undo: undo.callback(micro_batches.by_tensor.clear),
    shown_as="A stage's `get_*_ops`",
    optional=True,
    lazy=True,
)
