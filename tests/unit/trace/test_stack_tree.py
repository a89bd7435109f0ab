"""A site that is recognised is the one that describing the stack afresh would give."""

import random
import sys

import pytest
import torch

from safe_dist._rank.trace.sites import Sites
from safe_dist._stacks import frames

SOURCE = """
def step(path, then):
    if not path:
        return then()
    function, line = path[0]
    if line:
        return function(path[1:], then)
    return function(path[1:], then)
"""


def function_in(file):
    names = {}
    exec(compile(SOURCE, file, "exec"), names)
    return names["step"]


USERS = [function_in(f"/project/{name}.py") for name in ("train", "model")]
TORCHS = [function_in(torch.nn.modules.module.__file__), function_in(torch.autograd.__file__)]


def random_path(rng, earlier):
    """Most paths differ from an earlier one in a single place, which is the hard case."""
    if not earlier or rng.random() < 0.1:
        functions = rng.choice([USERS + TORCHS, USERS + TORCHS * 8, TORCHS])
        length = rng.choice([1, 3, 8, 30, 150])
        return [(rng.choice(functions), rng.random() < 0.5) for _ in range(length)]
    path = list(rng.choice(earlier))
    place = rng.randrange(len(path) + 1)
    step = rng.choice(USERS + TORCHS), rng.random() < 0.5
    path[place : place + rng.choice([0, 1])] = rng.choice([[], [step]])
    return path


@pytest.mark.parametrize("seed", range(5))
def test_each_stack_gets_its_own_site_and_is_described_once(seed):
    rng = random.Random(seed)
    sites = Sites()
    paths = []

    def look():
        frame = sys._getframe(1)
        known = sites.find(frame)
        assert known.site == frames.describe_site(frames.walk(frame), False)
        return known

    for _ in range(150):
        paths.append(random_path(rng, paths))
    first, again = ([USERS[0](path, look) for path in paths] for _ in range(2))
    assert all(one is other for one, other in zip(first, again, strict=True))
    assert len({known.site for known in first}) > 10
