"""Accelerate on two gloo ranks."""

import importlib.util
import shutil
import sys
import time
from pathlib import Path

import pytest
from jobs import free_port, run, run_command, run_script, scratch_folder

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("accelerate"), reason="needs Accelerate"
)

EXAMPLE = Path(__file__).parents[3] / "examples" / "accelerate"
COMMAND = [Path(sys.executable).with_name("accelerate"), "launch"]
ON_CPUS = {"ACCELERATE_USE_CPU": "true"}
WATCHING = "safe-dist: watching this job: world size 2, backend gloo, timeout "


def launch(*arguments, command=COMMAND, config=EXAMPLE / "config.yaml", **env):
    options = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    options += [f"--config_file={config}"] if config else []
    return run_command([*command, *options, *arguments], env=ON_CPUS | env)


def as_workers(script, *arguments):
    """Forks ranks that have the variables which the launcher makes of the example's config."""
    env = ON_CPUS | {"SAFE_DIST_TIMEOUT": "600", "LOCAL_WORLD_SIZE": "2"}
    return run_script(script, *arguments, env=env, switch="1", preload=["accelerate"])


@pytest.mark.patient
def test_the_example_gives_the_same_weights_from_the_default_file_and_switched_off():
    home = scratch_folder()
    (home / "accelerate").mkdir()
    shutil.copy(EXAMPLE / "config.yaml", home / "accelerate" / "default_config.yaml")
    module = [sys.executable, "-m", "accelerate.commands.launch"]
    watched = launch(EXAMPLE / "train.py", command=module, config=None, HF_HOME=str(home))
    stock = launch(EXAMPLE / "train.py", SAFE_DIST="0")
    (result,) = [line for line in stock.healthy().output.splitlines() if "weights" in line]
    assert result.startswith("2 processes") and result in watched.healthy().output
    assert watched.output.count("safe-dist:") == watched.output.count(WATCHING + "10m") == 1
    assert "safe-dist" not in stock.output


@pytest.mark.parametrize(
    ("rank_1", "code", "words"),
    [
        ("exits", "rank-exited", []),
        ("waits", "collective-mismatch", ["Accelerate's wait_for_everyone", "prepare_again.py:15"]),
        ("gathers", "collective-mismatch", ["Accelerate's gather", "prepare_again.py:17"]),
    ],
)
@pytest.mark.patient
def test_rank_0_alone_prepares_again(rank_1, code, words):
    start = launch if rank_1 == "exits" else as_workers
    outcome = start(Path(__file__).with_name("prepare_again.py"), rank_1)
    outcome.stopped(code, None, "Accelerate's prepare", "prepare_again.py:13", *words)
    if start is launch:
        assert f"error[{code}]" in outcome.output.partition("Root Cause")[2]


@pytest.mark.parametrize("script", ["test_script", "test_ops", "test_sync"])
@pytest.mark.patient
def test_accelerates_own_scripts_raise_no_finding(script):
    package = Path(importlib.util.find_spec("accelerate").origin).parent
    outcome = as_workers(package / "test_utils" / "scripts" / f"{script}.py").healthy()
    assert WATCHING + "10m" in outcome.output


def test_main_process_work_is_a_section_and_backward_is_named():
    def body(rank):
        import torch
        from accelerate import Accelerator

        import safe_dist_accelerate

        safe_dist_accelerate.install(timeout=3, warn_after=1, grace=1)
        accelerator = Accelerator()
        assert accelerator.num_processes == 2
        with accelerator.main_process_first():
            time.sleep(0 if rank else 4.5)

        @accelerator.on_main_process
        def upload(seconds):
            time.sleep(seconds)
            return "done"

        assert upload(4.5) == (None if rank else "done")
        model = accelerator.prepare(torch.nn.Linear(3, 3))
        time.sleep(600 * rank)
        accelerator.backward(model(torch.ones(1, 3)).sum())

    outcome = run(body, start=None, env=ON_CPUS)
    outcome.stopped("rank-stalled", [1], "Accelerate's backward")
    notices = [line for line in outcome.output.splitlines() if "section" in line]
    for name in ("main_process_first", "on_main_process"):
        assert any(name in line for line in notices), outcome.output


def test_notice_when_the_processes_never_meet():
    def body(rank):
        from accelerate import Accelerator

        import safe_dist_accelerate

        safe_dist_accelerate.install()
        return [Accelerator().num_processes for _ in range(2)]

    outcome = run(body, start=None, env={"CUDA_VISIBLE_DEVICES": ""}).healthy()
    assert outcome.results == [[1, 1], [1, 1]]
    assert outcome.output.count("2 processes were launched, but Accelerate is not distributed") == 1
