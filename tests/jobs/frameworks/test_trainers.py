"""The examples for Lightning and for Transformers' Trainer, and Trainer's section."""

import importlib.util
import time
from pathlib import Path

import pytest
from jobs import run, run_script

EXAMPLES = Path(__file__).parents[3] / "examples"
WATCHING = "safe-dist: watching this job: world size 2, backend gloo, timeout 10m"
LAUNCHED = {"HF_HUB_OFFLINE": "1", "LOCAL_WORLD_SIZE": "2"}
TRAINER = {"preload": ["transformers.trainer"], "switch": "1"}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@needs("lightning")
@pytest.mark.patient
def test_the_lightning_example():
    script = EXAMPLES / "lightning" / "train.py"
    output = run_script(script, env=LAUNCHED, preload=["lightning"]).healthy().output
    assert WATCHING in output and "y = 3.0 x + 1.0" in output
    outcome = run_script(script, "--mistake", env=LAUNCHED, preload=["lightning"])
    words = ('self.log("loss", loss, sync_dist=True)', "pass rank_zero_only=True")
    outcome.stopped("collective-mismatch", None, *words)


@needs("transformers")
@pytest.mark.patient
def test_the_trainer_example():
    script = EXAMPLES / "trainer" / "train.py"
    env = LAUNCHED | {"SAFE_DIST_TIMEOUT": "10m"}
    output = run_script(script, env=env, **TRAINER).healthy().output
    assert WATCHING in output and "evaluation loss 0.00" in output
    outcome = run_script(script, "--mistake", env=env, **TRAINER)
    outcome.stopped("collective-mismatch", None, "metrics = trainer.evaluate()")


@needs("transformers")
def test_main_process_first_is_a_section_and_its_barrier_is_not():
    def body(rank):
        from transformers import TrainingArguments

        arguments = TrainingArguments("out", use_cpu=True, report_to=[])
        with arguments.main_process_first(local=False, desc="tokenizing"):
            time.sleep(0 if rank else 4.5)
        time.sleep(0 if rank else 600)  # STUCK
        with arguments.main_process_first():
            pass

    settings = {"SAFE_DIST_TIMEOUT": "3", "SAFE_DIST_WARN_AFTER": "1", "SAFE_DIST_GRACE": "1"}
    outcome = run(body, start=None, env=LAUNCHED | settings, **TRAINER)
    outcome.stopped("rank-stalled", [0], "# STUCK")
    notices = [line for line in outcome.output.splitlines() if "section" in line]
    assert any("main_process_first" in line for line in notices), outcome.output
