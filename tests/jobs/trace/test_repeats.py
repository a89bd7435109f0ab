"""Training that repeats its samples gets a warning, and whatever only resembles it gets none."""

import random

import pytest
import torch
from jobs import marked_lines, run
from models import inputs, network, wrapped
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

from safe_dist._rank.trace.recorder import Current

ROWS = torch.arange(240.0).view(48, 5).sin()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).pow(2).mean().backward()  # HERE
        optimizer.step()


def shared_out(rows=ROWS, **options):
    return DataLoader(rows, 4, sampler=DistributedSampler(rows), **options)


class Windows(Dataset):
    """The index is ignored, so only the seed of `random` decides what a rank gets."""

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return ROWS[random.randrange(48)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class TakesAnything(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch["rows"])


def test_the_epoch_is_never_set():
    def body(rank):
        model, loader = wrapped(), shared_out(num_workers=1, persistent_workers=True)
        for _ in range(2):
            train(model, loader)
            with torch.no_grad():
                for batch in DataLoader(ROWS, 8):
                    model(batch)

    words = "2 epochs", "is never set", "set_epoch", "for batch in batches"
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
        train(model, DataLoader(ROWS, 4, shuffle=True, generator=order))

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
@pytest.mark.parametrize("same", [False, True])
def test_a_sharded_model_whose_first_layer_gets_the_same_inputs_everywhere(same):
    def body(rank, same):
        class Timed(torch.nn.Sequential):
            def forward(self, batch):
                times, rows = batch
                return self[0](times) + self[1](rows)

        model = Timed(network(), network())
        for part in (*model, model):
            torch.distributed.fsdp.fully_shard(part)
        train(model, [(ROWS[i], inputs(0 if same else rank, i)) for i in range(9)])

    outcome = run(body, args=[same])
    assert outcome.finding("data-repeats") if same else outcome.healthy()


@needs_fsdp2
def test_sharded_ranks_that_share_out_each_sequence():
    def body(rank):
        def exchange(gradient):
            torch.distributed.reduce_scatter_tensor(torch.zeros(1), torch.zeros(2))

        model = torch.distributed.fsdp.fully_shard(network())
        model.register_forward_hook(lambda _, given, out: out.register_hook(exchange) and None)
        train(model, DataLoader(ROWS, 4))

    run(body).healthy()


@pytest.mark.parametrize("source", ["batcher", "stream", "one seed", "dictionaries"])
def test_the_same_samples_whatever_makes_the_batches(source):
    def body(rank, source):
        random.seed(0)
        if source == "dictionaries":
            model = torch.nn.parallel.DistributedDataParallel(TakesAnything(5, 2))
            return train(model, ({"rows": rows, "mode": "loss"} for rows in ROWS.split(4)))
        sources = {
            "batcher": ROWS[0::2].split(4),
            "stream": DataLoader(Stream(), 4),
            "one seed": shared_out(Windows()),
        }
        return train(wrapped(), sources[source])

    finding = run(body, args=[source]).finding("data-repeats", [], "train on the same samples")
    assert "Sampler" not in finding["text"]


def test_the_same_samples_after_a_warm_up_on_one_made_up_batch():
    def body(rank):
        train(wrapped(), [torch.ones(4, 5)] * 20 + [*ROWS.split(4)] * 8)

    run(body).finding("data-repeats", [], "train on the same samples")


def test_loaders_that_only_seem_to_repeat():
    def body(rank):
        def noted(model, batches):
            """A peer has the time to compare whatever this publishes."""
            train(model, batches)
            marks = [None, None]
            torch.distributed.all_gather_object(
                marks, Current.recorder.checks.running["data-repeats"].samples.latest()
            )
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
        random.seed(rank)
        for rows in (own, ROWS[rank::2], Subset(ROWS, range(rank, 48, 2)), Windows()):
            noted(wrapped(), DataLoader(rows, 4))
        noted(wrapped(), [torch.ones(4, 5)] * 9)
        # What differs is text, or inside an object that only the script's code can read.
        for mine in (f"file-{rank}", random.Random(rank)):
            model = torch.nn.parallel.DistributedDataParallel(TakesAnything(5, 2))
            noted(model, ({"rows": rows, "mine": mine} for rows in ROWS.split(4)))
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


def test_a_generator_that_is_given_the_same_noise_on_every_rank():
    def body(rank):
        generator, critic = wrapped(), wrapped()
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in (generator, critic)]
        for step, noise in enumerate(ROWS.split(4)):
            generator(noise).sum().backward()
            optimizers[0].step()
            critic(inputs(rank, step)).sum().backward()
            optimizers[1].step()

    run(body).healthy()
