"""`explain` on the Flight Recorder dumps of real jobs that ran without safe_dist."""

import contextlib
import json
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines
from setups import BOUND, GLOO, LEGACY, NCCL, on, set_timeout, start

from safe_dist._cli.main import main

C10D = torch._C._distributed_c10d
RECORDING = {"TORCH_FR_BUFFER_SIZE": "2000", "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}


@pytest.fixture
def explain(capsys, setup):
    if setup is GLOO and not hasattr(C10D, "_dump_fr_trace"):
        pytest.skip("this torch records no call of gloo")

    def run(folder, *flags):
        main(["explain", str(folder), "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return run


def every_call(rank, group):
    """The ranks' entries for these differ in many ways that are no fault."""
    on_gloo = dist.get_backend() == "gloo"
    pieces = [torch.ones(2) for _ in range(3)]
    dist.broadcast(torch.ones(4), 1)
    dist.reduce(torch.ones(4), 1)
    dist.barrier()
    dist.all_gather(pieces, torch.ones(2))
    dist.reduce_scatter(torch.ones(2), pieces)
    dist.gather(torch.ones(2), pieces if rank == 0 else None)
    dist.scatter(torch.ones(2), pieces if rank == 0 else None)
    dist.all_to_all_single(torch.ones(3 * (rank + 1)), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
    if not on_gloo:
        dist.all_gather([torch.ones(size + 1) for size in range(3)], torch.ones(rank + 1))
        dist.reduce_scatter(torch.ones(rank + 1), [torch.ones(size + 1) for size in range(3)])
    with dist._coalescing_manager():
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(3))
    if rank:
        (dist.send if rank == 1 else dist.recv)(torch.ones(7), 3 - rank, group)
        dist.all_reduce(torch.ones(5), group=group)
        batch = [dist.P2POp(call, torch.ones(8), 3 - rank) for call in (dist.isend, dist.irecv)]
        for request in dist.batch_isend_irecv(batch):
            request.wait()
    dist.all_reduce(last := torch.ones(1))
    last.item()


def dump(rank, folder):
    name, options = "_dump_fr_trace", {}
    if dist.get_backend() != "gloo":
        name, options = ("_dump_nccl_trace", {}) if LEGACY else (name, {"backend": "nccl2"})
    for suffix, form in (("", "pickle"), ("_json", "json")):
        Path(folder, form).mkdir(parents=True, exist_ok=True)
        Path(folder, form, f"rank{rank}").write_bytes(getattr(C10D, name + suffix)(**options))


def meet(rank, name):
    Path(f"{name}-{rank}").touch()
    while len(list(Path().glob(f"{name}-*"))) < 3:
        time.sleep(0.02)


def healthy_and_then_one_short(rank):
    start(rank)
    every_call(rank, dist.new_group([1, 2]))
    time.sleep(1.3)  # A thread of torch's retires a call, for ProcessGroupNCCL2 once a second.
    dump(rank, "healthy")
    if rank != 1:
        dist.all_reduce(torch.ones(4), async_op=True)  # HERE
    dump(rank, "absent")
    meet(rank, "dumped")
    if rank == 1:
        dist.all_reduce(torch.ones(4, dtype=torch.int32), async_op=True)
    dump(rank, "differ")
    meet(rank, "done")


@on(GLOO, NCCL, BOUND)
def test_dumps_of_a_healthy_job_an_absent_rank_and_a_mismatch(setup, explain):
    outcome = setup.run(healthy_and_then_one_short, 3, stock=True, env=RECORDING)
    assert outcome.statuses == [0, 0, 0], outcome.output
    for form in ("pickle", "json"):
        healthy, absent, differ = (
            explain(outcome.folder / name / form) for name in ("healthy", "absent", "differ")
        )
        assert healthy["code"] == "none", healthy["text"]
        assert (absent["code"], absent["culprits"]) == ("rank-stalled", [1])
        assert "rank 1 called all_reduce int32[4] where ranks 0, 2" in differ["summary"]
    (line,) = marked_lines(healthy_and_then_one_short)
    assert explain(outcome.folder / "absent" / "pickle")["summary"].endswith(line)


def is_written(path):
    return path.read_bytes().endswith(b".")


def times_out(rank):
    start(rank)
    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    for step in range(30):
        if step == 29:
            set_timeout(1.5, group)
        if step < 29 or rank != 1:
            with contextlib.suppress(RuntimeError):
                model(torch.ones(2)).sum().backward()
    if dist.get_backend() == "gloo":
        meet(rank, "failed")
        dump(rank, ".")
        meet(rank, "dumped")
    else:
        time.sleep(60)


@on(GLOO, NCCL)
def test_dumps_after_a_timeout_with_a_buffer_that_has_wrapped(setup, explain):
    variables = dict.fromkeys(RECORDING, "10") | {
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": "torch_wrote_",
    }
    # ProcessGroupNCCL2 does not ask the other ranks to write theirs.
    writers = 3 if setup is GLOO or LEGACY else 2
    with setup.job(times_out, 3, stock=True, env=variables) as job:
        if setup is GLOO:
            job.finish()
        else:
            job.until(lambda: sum(map(is_written, job.folder.glob("torch_wrote_*"))) == writers)
    found = explain(job.folder / "pickle" if setup is GLOO else job.folder)
    expected = ("rank-stalled", [1]) if writers == 3 else ("unknown", [])
    assert (found["code"], found["culprits"]) == expected, found["text"]
    assert "rank 1" in found["summary"]
    assert "DDP's gradient sync" in found["text"]
