"""These functions reach into `fully_shard`, and never import it."""

import sys
from typing import Any

from safe_dist._rank.torch_api.targets import Target

_PACKAGES = "torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp"


def input_hooks() -> list[Target]:
    """Return the method that is given each sharded module's inputs, and makes no call."""
    modules = (sys.modules.get(f"{package}._fsdp_state") for package in _PACKAGES)
    targets = ((getattr(module, "FSDPState", None), "_root_pre_forward") for module in modules)
    return [target for target in targets if hasattr(*target)][:1]


def data_parallel_group(state: Any) -> Any:
    """Return the group that shares out a root module's shards, or None for an inner module."""
    if state._state_ctx.iter_forward_root is not state:
        return None
    for one in state._state_ctx.all_states:
        for group in vars(one).get("_fsdp_param_groups") or [one._fsdp_param_group]:
            if mesh := group and group.mesh_info:
                return getattr(mesh, "shard_process_group", None) or mesh.replicate_process_group
    return None
