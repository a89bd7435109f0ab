"""These private names of torch's and the frameworks' say what a call is made for."""

import sys
from typing import Any, NamedTuple

from safe_dist._model.calls import CHECKPOINT, FSDP_MODULE, METRIC
from safe_dist._rank.torch_api.targets import Target


class Caller(NamedTuple):
    """A function of this file makes calls for the thing that `path` leads to from its frame."""

    file: str
    kind: str
    path: tuple[str, ...]


_FSDP2 = Caller("_fsdp_param_group.py", FSDP_MODULE, ("self", "_module_fqn"))
_FSDP1 = Caller("fsdp/_runtime_utils.py", f"{FSDP_MODULE} with", ("handle", "flat_param", "_fqns"))
_LIGHTNING = Caller("logger_connector/result.py", METRIC, ("self", "meta", "name"))
CALLERS = {
    "unshard": _FSDP2,
    "post_backward": _FSDP2,
    "_unshard": _FSDP1,
    "update": _LIGHTNING,
    "compute": _LIGHTNING,
    "all_reduce_dict": Caller("mmengine/dist/dist.py", METRIC, ("data",)),
    "_sync_dist": Caller("torchmetrics/metric.py", METRIC, ("self",)),
    "_save_state_dict": Caller("state_dict_saver.py", CHECKPOINT, ("storage_writer", "path")),
}
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def pipeline_messages() -> dict[Target, str]:
    """Each of these methods lists one micro-batch's messages, in the pass that is named."""
    stage: Any = sys.modules.get("torch.distributed.pipelining.stage")
    base = getattr(stage, "_PipelineStageBase", None)
    methods = {
        (base, f"get_{short}_{direction}_ops"): name
        for short, name in (("fwd", "forward"), ("bwd", "backward"))
        for direction in ("send", "recv")
    }
    return {target: name for target, name in methods.items() if hasattr(*target)}
