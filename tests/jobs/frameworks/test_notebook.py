"""Accelerate's `notebook_launcher`, which forks the workers from a process that lives on."""

import importlib.util
import json
from pathlib import Path

import pytest
from jobs import free_port, run

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("accelerate"), reason="needs Accelerate"
)


def train(name):
    import models
    import torch
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(models.network())
    models.fit(model, accelerator.process_index, 4)
    if name == "mistaken" and accelerator.is_main_process:
        accelerator.gather(torch.ones(1))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        Path(name).write_text(json.dumps([accelerator.num_processes, models.digest(model)]))


def notebook(rank, ports):
    from accelerate import notebook_launcher
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    import safe_dist_accelerate

    def cell(name):
        notebook_launcher(train, (name,), num_processes=2, use_port=ports.pop())
        return json.loads(Path(name).read_text())

    stock = cell("stock")
    safe_dist_accelerate.install(timeout="7m")
    with pytest.raises(ChildFailedError, match="collective-mismatch"):
        cell("mistaken")
    return stock, cell("mended")


@pytest.mark.patient
def test_a_mistake_fails_its_cell_and_the_mended_cell_gives_the_same_weights():
    ports = [free_port() for _ in range(3)]
    outcome = run(notebook, ranks=1, start=None, args=(ports,), preload=["accelerate"], limit=90)
    assert outcome.statuses == [0], outcome.output
    ((stock, mended),) = outcome.results
    assert stock == mended and stock[0] == 2
    assert outcome.output.count("watching this job: world size 2, backend gloo, timeout 7m") == 2
    assert [finding["code"] for finding in outcome.findings] == ["collective-mismatch"]
    assert "accelerator.gather(torch.ones(1))" in outcome.findings[0]["text"]
