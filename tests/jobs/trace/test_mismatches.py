"""Ranks that make different calls, and the reasons that the reports give."""

import contextlib
import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, run, run_torchrun
from models import fit, inputs, network, wrapped
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safe_dist

MISMATCH = "collective-mismatch"


def test_a_ddp_forward_on_one_rank():
    def body(rank):
        def validate(model):
            with torch.no_grad():
                model(inputs(0))  # HERE

        model = wrapped(norm=True)
        fit(model, rank, 3)
        if rank == 0:
            validate(model)
        dist.barrier()  # HERE

    run(body).stopped(MISMATCH, [0], "decorate validate()", "buffer sync", *marked_lines(body))


def test_a_ddp_forward_on_one_rank_that_shows_a_step_later():
    def body(rank):
        model = wrapped(norm=True)
        fit(model, rank, 3)
        if rank == 1:
            with torch.no_grad():
                score = model(inputs(0)).sum()  # HERE
            dist.all_reduce(score)
        fit(model, rank, 3)
        dist.barrier()

    run(body).stopped(MISMATCH, [1], "first difference", *marked_lines(body))


def test_unequal_batch_counts():
    def body(rank):
        fit(wrapped(), rank, 4 + (rank == 2))
        dist.barrier()

    run(body, 3).stopped(MISMATCH, [2], "unequal numbers of batches", "#5", "after #4")


def test_a_barrier_inside_a_branch_for_one_rank():
    def body(rank):
        model = wrapped()
        for _ in range(2):
            fit(model, rank, 2)
            if dist.get_rank() == 0:
                dist.barrier()

    finding = run(body, 3).stopped(MISMATCH, [0], "`if dist.get_rank() == 0`", "not on ranks 1-2")
    assert "batches" not in finding["text"]


def test_no_sync_on_one_rank():
    def body(rank):
        model = wrapped()
        fit(model, rank, 3)
        with model.no_sync() if rank == 1 else contextlib.nullcontext():
            fit(model, rank, 1)
        fit(model, rank, 2)
        dist.barrier()

    run(body, 3).stopped(MISMATCH, [1], "pass #4 was under no_sync() on rank 1")


def test_an_uneven_evaluation_long_ago_is_not_blamed():
    def body(rank):
        model = wrapped(True)
        fit(model, rank, 2)
        with torch.no_grad():
            for _ in range(3 - rank):
                model(inputs(rank))
        fit(model, rank, 3 + rank)
        dist.barrier()

    run(body).stopped(MISMATCH, [], "unequal numbers of batches")


def test_full_tensor_on_one_rank():
    def body(rank):
        from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

        sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        if rank == 0:
            print(sharded.full_tensor())  # HERE
        dist.barrier()

    run(body).stopped(MISMATCH, [0], "call full_tensor() on every", *marked_lines(body))


def test_a_forward_without_backward_some_steps_ago():
    def body(rank):
        model = wrapped()
        for step in range(9):
            loss = model(inputs(rank, step)).sum()  # HERE
            if (rank, step) != (0, 3):
                loss.backward()
        dist.barrier()

    run(body).stopped(MISMATCH, [0], "forward pass #4", "5 forward passes ago", *marked_lines(body))


@pytest.mark.parametrize(("log_loss", "code"), [(True, MISMATCH), (False, "rank-crashed")])
def test_a_parameter_without_gradient_on_one_rank(log_loss, code):
    def body(rank, log_loss):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.trunk, self.extra = nn.Linear(5, 2), nn.Linear(2, 2, bias=False)

            def forward(self, x, skip):
                return self.trunk(x) if skip else self.extra(self.trunk(x))

        model = DistributedDataParallel(Net())
        for step in range(6):
            model(inputs(rank), (rank, step) == (1, 3)).sum().backward()
            if log_loss:
                dist.all_reduce(torch.ones(1))

    run(body, args=[log_loss]).stopped(code, [1], "extra.weight got no gradient on rank 1")


def test_a_loop_of_reductions_that_ran_more_often():
    def body(rank):
        for _ in range(3 + rank):
            dist.all_reduce(torch.ones(1))
        dist.barrier()

    run(body).stopped(MISMATCH, None, "ran more often on rank 1", "4 times", "3 times")


def test_the_report_points_at_where_the_ranks_first_differed():
    def body(rank):
        if rank == 1:
            dist.all_reduce(torch.ones(1))  # HERE
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(7))

    outcome = run(body, 3)
    (error,) = (finding for finding in outcome.findings if finding["severity"] == "error")
    assert "first difference: collective #1" in error["text"]
    assert marked_lines(body)[0] in error["text"]


def test_a_sharded_state_dict_on_one_rank():
    def body(rank):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        fit(model, rank, 2)
        if rank == 0:
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # HERE
        dist.barrier()

    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    run(body).stopped(MISMATCH, [0], "state_dict() ", "on every rank", *marked_lines(body))


def test_ddp_built_again_on_one_rank():
    def body(rank):
        model = wrapped()
        if rank == 0:
            DistributedDataParallel(model.module)  # HERE
        dist.all_gather([torch.empty(1), torch.empty(1)], torch.tensor([24.0]))  # HERE

    finding = run(body).stopped(MISMATCH, [0], "wrap the model on every", *marked_lines(body))
    assert "params" not in finding["text"]


@pytest.mark.patient
def test_gloo_aborts_a_rank_and_torchrun_ends_the_rest():
    def body(rank):
        dist.barrier()
        dist.all_reduce(torch.ones(900 if rank == 1 else 300))  # HERE
        dist.barrier()

    run_torchrun(body, 3).stopped(MISMATCH, [1], "[900]", "[300]", *marked_lines(body))


def test_calls_that_finish_and_leave_the_fault_thousands_of_calls_behind():
    def body(rank):
        for step in range(10**6):
            dtype = torch.int32 if (rank, step) == (0, 700) else torch.float32
            dist.all_reduce(torch.zeros(1, dtype=dtype))

    run(body).stopped(MISMATCH, [], "collective #701", "int32", "agreed up to #700")


def test_a_rank_that_runs_far_ahead_and_blocks_somewhere_unrelated():
    def body(rank):
        for step in range(3000):
            if (rank, step) == (2, 40):
                dist.barrier(async_op=True)  # HERE
            dist.all_reduce(torch.zeros(1), async_op=True)  # HERE
        threading.Event().wait()

    run(body, 3, grace=0.5).stopped(MISMATCH, [2], "collective #41", *marked_lines(body))


def test_all_to_all_splits_that_gloo_lets_through():
    def body(rank):
        expected = [2, 3 if rank == 0 else 2]
        dist.all_to_all_single(torch.empty(sum(expected)), torch.ones(4), expected, [2, 2])

    run(body).stopped(MISMATCH, None, "rank 1 sends 2 elements to rank 0, which expects 3")


def test_a_message_too_large_for_its_buffer():
    def body(rank):
        dist.send(torch.ones(64), 1) if rank == 0 else dist.recv(torch.empty(8), 0)
        dist.barrier()

    run(body).stopped(MISMATCH, None, "sent float32[64]", "expected float32[8]")


def test_a_rank_that_skips_new_group():
    def body(rank):
        if rank != 2:
            dist.new_group([0, 1, 2])  # HERE
        dist.barrier()

    run(body, 3, grace=0.5).stopped("group-mismatch", [2], *marked_lines(body))


def test_groups_numbered_differently():
    def body(rank):
        if rank < 2:
            dist.new_group([0, 1])
        dist.new_group([1, 2])  # HERE
        time.sleep(30)

    run(body, 3, grace=0.5).stopped("group-mismatch", None, "every rank must", *marked_lines(body))


@pytest.mark.parametrize("fault", ["size", "root"])
@pytest.mark.parametrize("few", [64, 1])
def test_strict_raises_at_the_line_on_every_rank(fault, few):
    def body(rank, fault, few):
        safe_dist._rank.guards.strict._FEW = few
        time.sleep(0.3 * rank)
        try:
            if fault == "size":
                dist.all_reduce(torch.ones(8 if rank == 2 else 4))
            else:
                dist.broadcast(torch.ones(4), src=int(rank == 2))
        except safe_dist.DistributedError as error:
            return error.finding.code

    outcome = run(body, 3, args=[fault, few], strict=True, on_error="raise")
    outcome.finding(MISMATCH, [2])
    assert outcome.results == [MISMATCH] * 3
