"""A rank imports a fault's wording only when it has that fault, so this module imports none."""

import sys

import pytest
import torch
from jobs import run
from models import network

import safe_dist


@pytest.mark.parametrize("strict", [False, True])
def test_a_healthy_rank_imports_only_the_guards_that_it_needs(strict):
    def body(rank):
        torch.nn.parallel.DistributedDataParallel(network())
        safe_dist.check_same({"seed": 0})
        names = ("_rank.guards.strict", "_diagnose.rules.launch", "_diagnose.rules.models")
        return [f"safe_dist.{name}" in sys.modules for name in names]

    assert run(body, strict=strict).healthy().results == [[strict, False, False]] * 2
