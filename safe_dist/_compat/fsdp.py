"""These functions reach into `fully_shard`, and never import it."""

import sys
from typing import Any

from safe_dist._compat.targets import Target

_PACKAGES = "torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp"


def input_hooks() -> list[Target]:
    """This method is given a module's inputs before each forward pass, and makes no call."""
    modules = (sys.modules.get(f"{package}._fsdp_param_group") for package in _PACKAGES)
    owners = (getattr(module, "FSDPParamGroup", None) for module in modules)
    targets = ((owner, "_register_post_backward_hook") for owner in owners)
    return [target for target in targets if hasattr(*target)][:1]


def data_parallel_group(parameters: Any) -> Any:
    """Under HSDP, this is the group that shares out the shards."""
    mesh = parameters.mesh_info
    return getattr(mesh, "shard_process_group", None) or mesh.replicate_process_group
