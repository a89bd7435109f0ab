"""Applies the fixes that reports give, all of one table in one real job."""

import inspect
import re
from pathlib import Path

_NAMES = re.compile(r"\w+(?=[(=])|\w+_\w+")


class Mends:
    """A test module's functions, each of which follows some of the table's fixes."""

    def __init__(self, *tables):
        self.fixes = {key: text for table in tables for key, text in table.items()}
        self.steps = {}

    def of(self, *keys):
        def register(step):
            self.steps[step] = keys
            return step

        return register

    def apply(self, rank):
        for step in self.steps:
            print(f"applying {step.__name__}")
            step(rank)
        return sorted({key for keys in self.steps.values() for key in keys})

    def check(self, outcome):
        """The job was healthy and applied every fix, using each name that the fixes mention."""
        assert outcome.healthy().results == [sorted(self.fixes)] * 2
        source = Path(inspect.getfile(next(iter(self.steps)))).read_text()
        names = {name for text in self.fixes.values() for name in _NAMES.findall(text)}
        assert {name for name in names if name not in source} == set()


def gives(outcome, fix, *words):
    """The job was stopped, with this fix."""
    assert len(outcome.findings) == 1, outcome.output
    outcome.stopped(outcome.findings[0]["code"], None, fix, *words)


def in_step(model):
    """The ranks have the same weights, which are numbers."""
    import models

    import safe_dist

    assert all(weight.isfinite().all() for weight in model.parameters())
    safe_dist.check_same({"weights": models.digest(model)})


def write_late(name):
    """A reader that nothing holds back comes too early."""
    import time

    if not Path(name).exists():
        time.sleep(0.2)
        Path(name).write_text("ready")


def assert_written(name):
    assert Path(name).read_text() == "ready"
