"""Jobs that finish, with wrong numbers."""

import time

import pytest
import torch
import torch.distributed as dist
from jobs import marked_lines, run
from models import fit, inputs, wrapped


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
