"""Real jobs with a slow rank, and ones that only resemble them."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import run
from models import SlowSamples, wrapped
from torch.utils.data import DataLoader

import safe_dist


def warned():
    return safe_dist.any_rank(any(Path().glob("safe_dist_reports/*/finding*")))


def test_a_slow_loader_is_found_through_two_groups():
    def body(rank):
        pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
        model = wrapped(norm=True, process_group=pairs[2 + rank % 2])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step, x in enumerate(DataLoader(SlowSamples(800, 0.04 if rank == 3 else 0.01), 2)):
            dist.all_reduce(x, group=pairs[rank // 2])
            model(x).sum().backward()
            optimizer.step()
            if step % 10 == 9 and warned():
                break

    outcome = run(body, 4, warn_after=1.5, limit=80, ignore="data-repeats")
    words = "spent in the DataLoader, at", "in __getitem__", "on group 2 (ranks 2-3)", "ranks 0"
    finding = outcome.finding("straggler", [3], *words)
    assert outcome.statuses == [0] * 4 and finding["hosts"][0] in finding["summary"]


def extra_work(rank, kind):
    model = wrapped()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(80):
        time.sleep(0.04)
        if kind == "section" and rank == 0:
            with safe_dist.section("upload"):
                time.sleep(0.04)
        elif kind == "turns" and step % 2 == rank:
            time.sleep(0.04)
        elif kind == "checkpoint" and rank == 0 and step % 5 == 0:
            time.sleep(0.2)
        elif kind == "ignored" and rank == 0:
            time.sleep(0.04)
        model(torch.ones(4, 5)).sum().backward()
        optimizer.step()


def test_a_rank_that_is_slow_for_only_one_of_two_optimizers():
    def body(rank):
        models = wrapped(), wrapped()
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in models]
        while not warned():
            time.sleep(0.03 if rank else 0.005)
            for model, optimizer in zip(models, optimizers, strict=True):
                model(torch.ones(5)).sum().backward()
                optimizer.step()

    run(body, warn_after=0.3).finding("straggler", [1])


def test_sections_turns_checkpoints_and_an_ignored_straggler_get_no_warning():
    def outcome_of(kind):
        return run(extra_work, args=[kind], warn_after=1, ignore="straggler" * (kind == "ignored"))

    with ThreadPoolExecutor(4) as pool:
        for outcome in pool.map(outcome_of, ["section", "turns", "checkpoint", "ignored"]):
            outcome.healthy()
