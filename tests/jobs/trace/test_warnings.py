"""Jobs that finish, with wrong numbers."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import compare, marked_lines, run
from models import fit, inputs, wrapped

from safe_dist._rank.trace.recorder import Current


def warned(outcome, *expected):
    assert set(outcome.statuses) == {0}, outcome.output
    assert outcome.finding(*expected)["severity"] == "warning"


def test_a_loss_summed_with_an_accuracy_just_before_the_exit():
    def body(rank):
        def total(value):
            dist.all_reduce(torch.tensor([value]))

        if rank != 2:
            total(0.3)  # HERE
        total(97.0)  # HERE
        if rank == 2:
            total(0.3)

    outcome = run(body, 3)
    warned(outcome, "call-site-mismatch", [2])
    assert all(line in outcome.findings[0]["summary"] for line in marked_lines(body))


@pytest.mark.parametrize("pause", [0.4, 0.7, 1.0])
def test_the_warning_is_not_lost_when_the_job_ends_while_it_is_looked_into(pause):
    def body(rank, pause):
        if rank != 1:
            dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.zeros(1))
        if rank == 1:
            dist.all_reduce(torch.ones(1))
        time.sleep(pause)

    warned(run(body, 3, args=[pause]), "call-site-mismatch", [1])


def test_branches_that_take_turns_stay_quiet():
    def body(rank):
        for step in range(20):
            if step % 2 == rank:
                dist.all_reduce(torch.ones(1))
            else:
                dist.all_reduce(torch.zeros(1))
        for step in range(20):
            if step % 2 == rank:
                dist.all_reduce(torch.zeros(2))
                continue
            dist.all_reduce(torch.ones(2))

    run(body).healthy()


def test_a_rank_with_no_batch_answers_from_another_line():
    def body(rank):
        def report():
            dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1))

        def report_nothing():
            for _ in range(2):
                dist.all_reduce(torch.zeros(1))

        for step in range(6):
            report() if (step + rank) % 2 else report_nothing()
        for step in range(6):
            if (step + rank) % 2:
                report()
            if not (step + rank) % 2:
                report_nothing()
        for step in range(6):
            (report, report_nothing)[(step + rank) % 2]()
        for epoch in range(4):
            batches = 2 + (epoch + rank) % 2
            for _ in range(batches):
                report()
            while batches < 3:
                batches += 1
                report_nothing()
        time.sleep(1)

    run(body).healthy()


@pytest.mark.parametrize("strict", [False, True])
def test_data_that_is_received_as_bytes(strict):
    def body(rank):
        def own(tensor):
            return tensor.view(torch.uint8) if rank else tensor

        weights, gathered, exchanged = (
            torch.arange(4.0) * (1 - rank),
            torch.zeros(8),
            torch.zeros(4),
        )
        dist.broadcast(own(weights), 0)
        dist.all_gather(list(own(gathered).chunk(2)), own(weights))
        dist.all_to_all_single(own(exchanged), own(weights))
        time.sleep(1)
        return gathered.tolist(), exchanged.tolist()

    compare(body, strict=strict).same().healthy()


@pytest.mark.parametrize(
    ("call", "dtype", "count"),
    [("broadcast", "int32", 4), ("broadcast", "uint8", 4), ("all_reduce", "uint8", 16)],
)
def test_another_dtype_or_size_or_arithmetic_on_bytes_is_a_mismatch(call, dtype, count):
    def body(rank, call, dtype, count):
        tensor = torch.zeros(count, dtype=getattr(torch, dtype)) if rank == 0 else torch.zeros(4)
        dist.broadcast(tensor, 0) if call == "broadcast" else dist.all_reduce(tensor)

    run(body, args=[call, dtype, count]).finding("collective-mismatch", [], dtype, "float32")


def test_two_spellings_of_one_checkpoint_folder():
    def body(rank):
        import torch.distributed.checkpoint as checkpoint

        if rank == 0:
            Path("runs").mkdir()
            Path("latest").symlink_to("runs")
        dist.barrier()
        for other in (Path("runs/a").absolute(), "latest/a", "./runs/../runs/a/"):
            checkpoint.save({"w": torch.ones(2)}, checkpoint_id=other if rank else "runs/a")
        time.sleep(1)

    run(body).healthy()


def test_parameters_that_are_frozen_after_the_wrap():
    def body(rank):
        model = wrapped()
        fit(model, rank, 1)
        model.module[2].requires_grad_(False)
        model(inputs(rank)).sum().backward()
        return Current.recorder.training.state().without_gradient

    assert run(body).healthy().results == [["2.weight", "2.bias"]] * 2


def test_the_first_non_finite_value_is_traced_to_its_rank():
    def body(rank):
        dist.all_reduce(torch.tensor([float("inf")]), dist.ReduceOp.MIN)
        model = wrapped()
        fit(model, rank, 2)
        (model(inputs(rank)).sum() * (float("inf") if rank == 1 else 1)).backward()  # HERE
        fit(model, rank, 20)

    warned(run(body, 3, check_finite=True), "non-finite", [1], *marked_lines(body))


def test_a_grad_scalers_overflow_is_routine():
    def body(rank):
        model, scaler = wrapped(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(inputs(rank)).sum() * 100).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**127

    run(body, check_finite=True).healthy()
