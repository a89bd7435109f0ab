"""The patches go here: each target is an owner and the name of its attribute."""

import importlib
import threading
from typing import Any

import torch
from torch.distributed.algorithms import join
from torch.utils.data import DistributedSampler, dataloader
from torch.utils.data._utils import fetch, worker

from safe_dist._rank.torch_api import c10d, ddp

Target = tuple[Any, str]

NEW_GROUP: Target = c10d.module, "_new_process_group_helper"
SPLIT_GROUP: Target = torch.distributed.ProcessGroup, "split_group"
SHRINK: Target = getattr(torch._C._distributed_c10d, "Backend", None), "shrink"
START_COALESCING: Target = torch.distributed.ProcessGroup, "_start_coalescing"
END_COALESCING: Target = torch.distributed.ProcessGroup, "_end_coalescing"
ESTIMATE_TIME: Target = c10d.module, "_time_estimator"
LENGTHEN_TIMEOUTS: Target = c10d.module, "_add_ephemeral_timeout_for_all_pgs"
WAIT: Target = torch.distributed.Work, "wait"
GET_FUTURE: Target = torch.distributed.Work, "get_future"
FUTURE_WAIT: Target = torch._C.Future, "wait"
STREAM_WAIT: Target = torch.cuda.Stream, "wait_event"
THREAD_CRASH: Target = threading, "excepthook"
BACKWARD: Target = torch.autograd, "_engine_run_backward"
DDP_INIT: Target = ddp.DDP, "__init__"
DDP_VERIFY: Target = ddp.module, "_verify_param_shape_across_processes"
DDP_BEFORE_FORWARD: Target = ddp.DDP, "_pre_forward"
DDP_AFTER_FORWARD: Target = ddp.DDP, "_post_forward"
DDP_FORWARD: Target = ddp.DDP, "_run_ddp_forward"
JOIN_ENTER: Target = join.Join, "__enter__"
JOIN_EXIT: Target = join.Join, "__exit__"
LOADER_LENGTH: Target = dataloader.DataLoader, "__len__"
NEXT_BATCH: Target = getattr(dataloader, "_BaseDataLoaderIter", None), "__next__"
NEXT_INDEX: Target = NEXT_BATCH[0], "_next_index"
SHUFFLE: Target = DistributedSampler, "__iter__"
SET_EPOCH: Target = DistributedSampler, "set_epoch"
LOAD_STATE_DICT: Target = torch.nn.Module, "load_state_dict"
WORKER_LOOP: Target = worker, "_worker_loop"
FETCH: Target = fetch._MapDatasetFetcher, "fetch"
SCALE_LOSS: Target = getattr(torch.amp, "GradScaler", None), "scale"
WARNINGS: tuple[Target, ...] = tuple(
    (module, "warnings") for module in (c10d.module, ddp.module, dataloader, join)
)
"""These modules have patched functions that warn with a `stacklevel`."""


def group_methods(*names: str) -> list[Target]:
    """Return each place where ProcessGroup, or a backend's class, defines one of these methods."""
    native = torch._C._distributed_c10d
    kinds = ("ProcessGroup", "Backend", "ProcessGroupGloo", "ProcessGroupNCCL", "ProcessGroupNCCL2")
    owners = dict.fromkeys(getattr(native, kind) for kind in kinds if hasattr(native, kind))
    return [(owner, name) for owner in owners for name in names if name in vars(owner)]


def worker_pids(batches: object) -> list[int]:
    return [process.pid for process in getattr(batches, "_workers", ()) if process.pid]


def before_every_optimizer_step(hook: Any) -> Any:
    return importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(hook)


def after_every_optimizer_step(hook: Any) -> Any:
    """This returns a handle. `torch.optim` deletes the name of this submodule."""
    return importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(hook)
