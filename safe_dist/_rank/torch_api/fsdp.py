"""Read the private state of `fully_shard`, without importing it."""

from typing import Any


def data_parallel_group(state: Any) -> Any:
    """Return the group that shares out a root module's shards, or None for an inner module."""
    if state._state_ctx.iter_forward_root is not state:
        return None
    for one in state._state_ctx.all_states:
        for group in vars(one).get("_fsdp_param_groups") or [one._fsdp_param_group]:
            if mesh := group and group.mesh_info:
                return getattr(mesh, "shard_process_group", None) or mesh.replicate_process_group
    return None
