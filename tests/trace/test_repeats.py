"""Training that repeats its samples gets a warning, and whatever only resembles it gets none."""

import dataclasses

import pytest
import torch
from jobs import marked_lines, run
from models import inputs, network, wrapped
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

from safe_dist._trace.datasets import identity
from safe_dist._trace.recorder import Current

ROWS = torch.arange(240.0).view(48, 5).sin()
SHARE = [ROWS]


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:  # HERE
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()
        optimizer.step()


def shared_out(rows=ROWS, **options):
    return DataLoader(rows, 4, sampler=DistributedSampler(rows), **options)


class Augmented(Dataset):
    def __init__(self, files):
        self.files = files

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(5)


class Drawn(Augmented):
    def __getitem__(self, index):
        index = torch.randint(48, ())
        return ROWS[index]


class ByRank(Augmented):
    def __getitem__(self, index):
        return ROWS[index] + torch.distributed.get_rank()


class ByHelper(Augmented):
    def __getitem__(self, index):
        return self.load(index)

    def load(self, index):
        return SHARE[0][index]


class Noisy(list):
    def __getitem__(self, index):
        return super().__getitem__(index) + torch.rand(5)


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


def test_the_epoch_is_never_set():
    def body(rank):
        model, loader = wrapped(), shared_out(num_workers=1, persistent_workers=True)
        for _ in range(2):
            train(model, loader)
            with torch.no_grad():
                for batch in DataLoader(ROWS, 8):
                    model(batch)

    words = "2 epochs", "is never set", "set_epoch", *marked_lines(train)
    run(body).finding("data-repeats", [], *words)


def test_the_epoch_is_never_set_on_a_sampler_that_was_given_only_a_length():
    def body(rank):
        model, loader = wrapped(), DataLoader(ROWS, 4, sampler=DistributedSampler(range(48)))
        for _ in range(2):
            train(model, loader)

    run(body).finding("data-repeats", [], "is never set")


def test_every_rank_shuffles_with_the_same_seed():
    def body(rank):
        model = wrapped()
        order = torch.Generator().manual_seed(3)
        torch.manual_seed(rank)
        train(model, DataLoader(Augmented(["a"]), 4, shuffle=True, generator=order))

    words = "ranks 0-2 train on the same samples", "RandomSampler", *marked_lines(train)
    run(body, 3).finding("data-repeats", [], *words)


needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="it has no fully_shard")


@needs_fsdp2
def test_the_same_samples_under_fully_shard():
    def body(rank):
        model = network()
        for part in (model[0], model[2], model):
            torch.distributed.fsdp.fully_shard(part)
        train(model, DataLoader(ROWS, 4))

    run(body).finding("data-repeats", [], "ranks 0-1 train on the same", *marked_lines(train))


@needs_fsdp2
def test_sharded_ranks_that_share_out_each_sequence():
    def body(rank):
        def exchange(gradient):
            torch.distributed.reduce_scatter_tensor(torch.zeros(1), torch.zeros(2))

        model = torch.distributed.fsdp.fully_shard(network())
        model.register_forward_hook(lambda _, given, out: out.register_hook(exchange) and None)
        train(model, DataLoader(ROWS, 4))

    run(body).healthy()


def test_keys_that_the_loop_turns_into_the_same_samples():
    def body(rank):
        train(wrapped(), (ROWS[keys] for keys in DataLoader(range(48), 4)))

    run(body).finding("data-repeats", [], "train on the same samples")


def test_loaders_that_only_seem_to_repeat():
    def body(rank):
        def noted(model, batches):
            """A peer has the time to compare whatever this publishes."""
            train(model, batches)
            marks = [None, None]
            torch.distributed.all_gather_object(marks, Current.recorder.samples.latest())
            assert marks[0] is None or marks[0] != marks[1]

        model, loader, validation = wrapped(), shared_out(), shared_out()
        for epoch in range(3):
            loader.sampler.set_epoch(epoch)
            for _ in range(2):
                noted(model, loader)
            for batch in (*validation, *DataLoader(ROWS, 4)):
                model.module(batch)
            for batch in validation:
                torch.autograd.grad(model.module(batch.requires_grad_()).sum(), batch)
        for _ in range(3):
            noted(wrapped(), shared_out())
        for _ in range(4):
            noted(network(), validation)
        for part in range(3):
            noted(model, shared_out(ROWS + part + 1))
            noted(model, DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, shuffle=False)))

        own = torch.rand(24, 5, generator=torch.Generator().manual_seed(rank))
        for rows in (own, ROWS[rank::2], Subset(ROWS, range(rank, 48, 2)), Augmented([rank])):
            noted(wrapped(), DataLoader(rows, 4))
        for kind in (Drawn, ByRank):
            noted(wrapped(), DataLoader(kind([]), 4))
        noted(wrapped(), (own[keys] for keys in DataLoader(range(24), 4)))
        noted(wrapped(), DataLoader(ROWS, 4, collate_fn=lambda rows: torch.stack(rows) + own[0]))
        same = DataLoader(ROWS, 4)
        noted(wrapped(), (batch.chunk(2)[rank].clone() for batch in same))
        noted(wrapped(), (batch for i, batch in enumerate(same) if i % 2 == rank))
        noted(wrapped(), (mine for mine, _ in zip(shared_out(), same, strict=False)))
        model = wrapped()
        noted(model, (inputs(rank) for batch in same if torch.no_grad()(model)(batch).numel()))
        # Each rank is a stage or a slice of one replica.
        noted(wrapped().module, same)
        noted(wrapped(process_group=torch.distributed.new_subgroups(1)[0]), same)

    run(body).healthy()


def test_a_ranks_share_is_found_wherever_it_is_kept(monkeypatch):
    def datasets(share):
        nested = share
        for _ in range(10):
            nested = [nested]
        bulky = [[list(range(15)) for _ in range(15)] for _ in range(15)]
        held = lambda i: share[i], lambda i, rows=share: rows[i], Slotted(share), nested
        return *map(Augmented, (*held, [bulky, share])), Noisy(share), ByHelper([])

    def identities(share):
        monkeypatch.setitem(globals(), "SHARE", [share])
        return list(map(identity, datasets(share)))

    random_state = torch.get_rng_state()
    first = identities(ROWS[::2])
    assert first == identities(ROWS[::2].clone())
    assert not set(first) & set(identities(ROWS[1::2]))
    assert torch.equal(random_state, torch.get_rng_state())


def test_datasets_are_told_apart_without_loading_a_sample(tmp_path):
    numpy = pytest.importorskip("numpy")
    tokens = torch.zeros(1000, 128, dtype=torch.long)
    other = tokens.clone()
    other[:, 1:40] = 7
    looped = Augmented([])
    looped.files.append(looped)

    def datasets():
        arrays = numpy.arange(10**5), numpy.arange(10**5) + 1, numpy.float32(2)
        arrays += numpy.array([{"file": 1}]), numpy.array([{"file": 2}])
        held = *arrays, tmp_path / "0", tmp_path / "1", {"shard": 0}, {"shard": 1}, torch.ones(())
        plain = TensorDataset(tokens.clone()), TensorDataset(other), looped, torch.empty(0, 3)
        return *plain, list(range(9)), *map(Augmented, held)

    first = list(map(identity, datasets()))
    assert first == list(map(identity, datasets()))
    assert len(set(first) - {None}) == len(first)
    assert identity(Subset(Drawn([]), [0])) is None
