"""The script's streams, loggers, warnings, datasets and frames are as on stock torch."""

import inspect
import logging
import os
import pickle
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import compare, run
from models import inputs, network, wrapped
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import safe_dist


def test_streams_and_loggers_are_not_patched():
    def body(rank):
        from tqdm.contrib import DummyTqdmFile

        sys.stdout = DummyTqdmFile(sys.stdout)
        owners = sys.stdout, sys.__stdout__, sys.stderr, logging.Logger, logging.root

        def methods():
            return [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]

        before = methods()
        safe_dist.init("gloo")
        print("a line")
        return before == methods()

    assert run(body, 1, start=None).healthy().results == [True]


def test_log_handlers_get_the_same_records_from_the_same_frames():
    def body(rank):
        seen = []

        class Intercept(logging.Handler):
            def emit(self, record):
                frame = inspect.currentframe().f_back
                while frame.f_code.co_filename == logging.__file__:
                    frame = frame.f_back
                kind = type(pickle.loads(pickle.dumps(record))).__name__
                seen.append([frame.f_lineno, record.lineno, kind, sorted(vars(record))])

        usual = logging.getLogRecordFactory()

        class Record(usual):
            def __init__(self, *args, **kwargs):
                usual.__init__(self, *args, **kwargs)

        logging.basicConfig(handlers=[Intercept()], force=True)
        try:
            raise KeyError(1)
        except KeyError:
            logging.warning("going on", exc_info=())
        logging.setLogRecordFactory(lambda *args, **kwargs: usual(*args, **kwargs))
        logging.warning("again")
        return seen, usual.getMessage(Record("", 0, "", 0, "step %d", (1,), None))

    compare(body, 1).same().healthy()


def test_torchs_warnings_name_the_same_lines():
    def body(rank):
        class Longer(IterableDataset):
            def __iter__(self):
                return iter(range(2))

            def __len__(self):
                return 1

        seen = []
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, _, file, line, *rest: seen.append([file, line])
        loader = DataLoader(Longer())
        for _ in zip(range(len(loader) + 1), loader, strict=False):
            pass
        DistributedDataParallel(network(), check_reduction=True)
        dist.barrier(dist.new_group([0]))
        return seen

    first, second = compare(body).same().healthy().results
    assert len(first) == 2
    assert len(second) == 3


def test_a_datasets_length_is_asked_for_only_as_often_as_on_stock_torch():
    def body(rank):
        class Listed:
            asked = 0

            def __getitem__(self, index):
                return inputs(rank, index)

            def __len__(self):
                Path(f"asked-{rank}-{Listed.asked}").touch()
                Listed.asked += 1
                return 8

        model = wrapped()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in DataLoader(Listed()):
            model(batch).sum().backward()
            optimizer.step()
        return Listed.asked

    compare(body).same().healthy()


def test_variables_outlast_a_report_under_a_profiler():
    def body(rank):
        def profile(frame, event, _):
            if event == "c_call" and frame.f_code is work.__code__:
                time.sleep(0.1)

        def work(steps):
            pending = dist.all_reduce(torch.ones(1), async_op=True)
            for step in range(steps):
                if step >= 0:
                    abs(step)
            return steps, bool(pending)

        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os._exit(0)
        sys.setprofile(profile)
        Path("result-0").write_text(str(work(25)[0]))
        os._exit(0)

    outcome = run(body)
    assert outcome.results == [25]
    assert outcome.findings


def test_exceptions_at_the_recursion_limit_and_after_the_modules_are_cleared():
    def body(rank):
        def descend():
            try:
                raise ValueError(descend())
            except (RecursionError, ValueError):
                return 1

        def suspended():
            try:
                yield
            finally:
                write(2, b"closed\n")

        write = os.write
        os.kept = suspended()
        next(os.kept)
        return descend()

    stock, safe = compare(body, 1)
    assert safe.healthy().results == stock.results == [1]
    assert safe.output.splitlines()[1:] == stock.output.splitlines()
