"""Process groups: their names, members, backends and time limits."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

module: Any = distributed_c10d
OLDEST_TORCH = (2, 4)
TORCH_VERSION = str(torch.__version__)
_RELEASE = tuple(int(part) for part in TORCH_VERSION.split(".")[:2])

_NEEDED = (
    "distributed.ProcessGroup.unbox",
    "distributed.Work.unbox",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.distributed_c10d._world.pg_map",
    "distributed.distributed_c10d._get_default_timeout",
    "_C._dispatch_keyset_full_after",
    "_C._current_graph_task_id",
    "autograd._engine_run_backward",
    "nn.parallel.distributed._verify_param_shape_across_processes",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "utils.data.dataloader._BaseDataLoaderIter",
    "utils.data._utils.worker._worker_loop",
)


def unsupported() -> str | None:
    """Why calls cannot be traced on this torch, if they cannot."""
    if _RELEASE < OLDEST_TORCH:
        return f"torch {TORCH_VERSION} is older than {'.'.join(map(str, OLDEST_TORCH))}"
    for path in _NEEDED:
        found: object = torch
        for name in path.split("."):
            if (found := getattr(found, name, None)) is None:
                return f"torch {TORCH_VERSION} has no torch.{path}"
    return None


def all_groups() -> list[Any]:
    return list(module._world.pg_map)


def is_registered(group: object) -> bool:
    return group in module._world.pg_map


def group_name(group: Any) -> str:
    return str(module._world.pg_names[group])


def group_label(group: Any) -> str:
    description = getattr(group, "group_desc", "")
    return "" if description in ("undefined", "default_pg") else str(description)


def group_store(group: Any) -> Any:
    return module._world.pg_map[group][1]


def members(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def device_backends(backend: object) -> dict[str, str]:
    """Which backend serves each type of device, for what `init_process_group` was given."""
    config = module.BackendConfig(module.Backend(backend or "undefined"))
    return {device: str(name) for device, name in config.get_device_backend_map().items()}


def default_timeout(backend: object) -> timedelta:
    if str(backend).lower() == "nccl" and not dist.is_nccl_available():
        return timedelta(minutes=10)  # torch would warn.
    timeout: timedelta = module._get_default_timeout(module.Backend(backend or "undefined"))
    return timeout


def is_torchs_default(timeout: timedelta) -> bool:
    """By identity, so that a caller's own 30 minutes still count as the caller's."""
    return timeout is module.default_pg_timeout or timeout is module.default_pg_nccl_timeout


def backend_of(group: Any, device: str) -> Any:
    try:
        backend = group._get_backend(torch.device(device))
    except RuntimeError:
        return None
    return getattr(backend, "wrapped_pg", backend)


def get_timeout(backend: Any) -> timedelta | None:
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return timeout if isinstance(timeout, timedelta) else None


def set_timeout(backend: Any, timeout: timedelta) -> bool:
    setter = getattr(backend, "set_timeout", None) or getattr(backend, "_set_default_timeout", None)
    if setter is None or get_timeout(backend) is None:
        return False
    setter(timeout)
    return True


def gloo_timeout_is_fixed() -> bool:
    """Before `Backend.set_timeout`, gloo kept the limit that a group was created with."""
    return not hasattr(dist.ProcessGroupGloo, "set_timeout")


@contextlib.contextmanager
def temporary_timeout(group: Any, timeout: timedelta) -> Iterator[None]:
    backends = [backend_of(group, device.type) for device in group._device_types]
    before = [(backend, get_timeout(backend)) for backend in backends]
    try:
        for backend in backends:
            set_timeout(backend, timeout)
        yield
    finally:
        for backend, limit in before:
            if limit is not None:
                set_timeout(backend, limit)


def calls_so_far(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0


def collective_device(group: Any) -> Any:
    choose = getattr(module, "_get_object_coll_device", None) or module._get_pg_default_device
    return choose(group)


def agent_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def close_gloo_connections(backend: Any) -> None:
    """Makes every blocked call raise. gloo's `abort` does nothing; a `recv` that times out does."""
    unused_tag = 0x5AFED157
    for peer in range(backend.size()):
        if peer != backend.rank():
            try:
                backend.recv([torch.empty(1)], peer, unused_tag).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                if "Timed out" in str(error):
                    return


def abort(backend: Any) -> None:
    """Can block for good."""
    method = getattr(backend, "abort", None) or getattr(backend, "_shutdown", None)
    if method is not None:
        method()
