"""Every bit of a tensor counts, and so does its place. The schedule keeps the cost down."""

import itertools
import random

import pytest
import torch

from safe_dist._checks import fingerprints
from safe_dist._checks.drift import schedule

DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.complex64, torch.complex128, torch.int64, torch.uint8),
)


def of(*tensors, salt=0):
    sums = fingerprints.take(tensors, salt)
    return fingerprints.Readback().start(sums, len(tensors), len(tensors)).result()


def noise(count, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    raw = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_one_bit_changes_its_own_tensors_fingerprint(dtype):
    chance = random.Random(0)
    for count in (1, 232, 233, 234, 466, 467, 5000, 233 * 256 * 17 + 700):
        tensor, other = noise(count, dtype), torch.ones(3)
        before = of(other, tensor, other)
        raw = tensor.view(torch.uint8)
        for place in (0, len(raw) - 1, *(chance.randrange(len(raw)) for _ in range(4))):
            bit = 1 << chance.choice((0, 7, chance.randrange(8)))
            raw[place] ^= bit
            after = of(other, tensor, other)
            raw[place] ^= bit
            assert [a == b for a, b in zip(before, after, strict=True)] == [True, False, True]


def test_values_that_moved_are_found_by_one_of_two_checks():
    tensor = noise(4000, torch.float32)
    for distance in (1, 2, 64, 233, 239, 466, 3999):
        swapped = tensor.clone()
        swapped[[0, distance]] = tensor[[distance, 0]]
        assert any(of(swapped, salt=salt) != of(tensor, salt=salt) for salt in (100, 200))
    square = tensor[:3969].view(63, 63)
    moved = square, square.flip(0), square.flip(1), square.T.contiguous(), square.roll(1)
    assert len({of(one)[0] for one in moved}) == len(moved)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_signs_count_and_a_nan_equals_itself(dtype):
    for count in (1, 2, 256, 1024, 1 << 16):
        zeros = torch.zeros(count, dtype=dtype)
        assert of(zeros) != of(-zeros)
    nan = torch.full((9,), float("nan"), dtype=dtype)
    assert of(nan) == of(nan.clone())


def test_every_layout_counts_its_own_elements_and_no_others():
    layouts = (
        lambda t: t[3:1003],
        lambda t: t[:1200].view(30, 40).T,
        lambda t: t[:1200].view(2, 5, 6, 20).permute(0, 3, 1, 2),
        lambda t: t[1::2],
        lambda t: t[:1200].view(30, 40)[:, 5:9],
        lambda t: t[7].expand(5, 5),
        lambda t: t[9],
    )
    for layout in layouts:
        whole = noise(600_000, torch.float32)
        before = of(layout(whole))
        inside = layout(torch.arange(len(whole))).flatten()
        apart = torch.zeros_like(whole)
        apart[inside] = whole[inside]
        assert of(layout(apart)) == before
        whole.view(torch.int32)[inside[-1]] ^= 1
        assert of(layout(whole)) != before
    assert of(whole[3:1003]) == of(whole[3:1003].clone())
    assert of(torch.empty(0, 4), whole) == [0, *of(whole)]


def test_a_fingerprint_leaves_no_trace():
    parameter = torch.nn.Parameter(torch.rand(700, 3))
    loss = parameter.square().sum()
    state = torch.get_rng_state()
    many = of(*[parameter] * 600)
    assert set(many) == set(of(parameter))
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(part.values.requires_grad for part in fingerprints.take([parameter], 0))
    loss.backward()  # It refuses if the parameter's version has changed.


def ticks(seconds_a_step, cost, until):
    plan, checked = schedule.Schedule(), []
    while plan.next <= until:
        checked.append(plan.next)
        plan.checked(plan.next, plan.next * seconds_a_step + cost * (len(checked) - 1), cost)
    return checked


def test_the_schedule_keeps_to_a_hundred_steps_unless_that_costs_too_much():
    assert ticks(1.0, 0.01, 300) == [0, 1, 2, 4, 8, 16, 32, 64, 100, 200, 300]
    for step, cost in itertools.product((0.001, 0.03, 2.0), (0.0002, 0.01, 3.0)):
        checked = ticks(step, cost, 10**7 if cost / step > 1 else 10**5)
        gap = checked[-1] - checked[-2]
        assert cost <= schedule.MAX_TIME_SHARE * gap * step * 1.001
        assert gap == 100 or cost > schedule.MAX_TIME_SHARE * gap / 2 * step * 0.999
        assert checked[-1] % gap == 0
    assert ticks(0.001, 3.0, 10**4) == [0, 1]
