"""A top-level `safe_dist` key, with nothing else of safe_dist's in an MMEngine config."""

import contextlib
import functools
import importlib.util
import io
import sys
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mmengine"), reason="needs MMEngine")

WATCHING = "safe-dist: watching this job: world size 2, backend gloo, timeout 7m"
INHERITED = 'custom_imports = dict(imports=["colorsys"])\ncustom_hooks = [dict(type="EMAHook")]\n'
KEY = 'safe_dist = dict(timeout="7m")\n'

run = functools.partial(jobs.run, start=None, preload=["mmengine.runner"])


def train(rank, flexible, key):
    import mmengine_parts as parts
    import models

    # MMEngine's EMAHook cannot save a FlexibleRunner's checkpoint.
    hook = "SyncBuffersHook" if flexible else "EMAHook"
    base = parts.BASE + parts.FLEXIBLE * flexible + INHERITED.replace("EMAHook", hook)
    Path(f"base_{rank}.py").write_text(base)
    runner = parts.build(rank, f'_base_ = "base_{rank}.py"\n{key}')
    runner.train()
    assert runner.cfg.custom_imports == {"imports": ["colorsys"]}
    assert ("safe_dist_mmengine" in sys.modules) == bool(key)
    (inherited,) = [each for each in runner.hooks if type(each).__name__ == hook]
    return models.digest(runner.model), flexible or models.digest(inherited.ema_model)


def resume(rank, work):
    import mmengine_parts as parts

    options = {"work_dir": work, "resume": True, "train_cfg.max_epochs": 3}
    runner = parts.build(rank, Path(work, "config_0.py").read_text(), options)
    runner.train()
    return [type(hook).__name__ for hook in runner.hooks].count("SafeDistHook")


@pytest.mark.parametrize("flexible", [False, True], ids=["Runner", "FlexibleRunner"])
@pytest.mark.patient
def test_the_key_keeps_inherited_hooks_and_results_and_its_dump_resumes(flexible):
    stock = run(train, args=(flexible, "")).healthy()
    watched = run(train, args=(flexible, KEY)).healthy()
    assert watched.results == stock.results and len(stock.results) == 2
    assert "safe-dist" not in stock.output
    assert watched.output.count("safe-dist:") == watched.output.count(WATCHING) == 1

    work = watched.folder / "work"
    assert "SafeDistHook" not in (work / "config_0.py").read_text()
    # MMEngine's checkpoints hold objects that torch no longer loads by default.
    trusting = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    resumed = run(resume, args=(str(work),), env=trusting).healthy()
    assert resumed.results == [1, 1] and resumed.output.count(WATCHING) == 1
    assert "resumed epoch: 2" in resumed.output and (work / "epoch_3.pth").exists()


def hooks_from(text, base="", options=()):
    """The settings of each hook of ours in a runner, and what safe_dist said while it was built."""
    import mmengine_parts  # noqa: F401
    from mmengine import Config, DictAction
    from mmengine.runner import Runner

    Path("base.py").write_text(f'model = dict(type="Net")\nwork_dir = "work"\n{INHERITED}{base}')
    lazy = "from mmengine.config import read_base\nwith read_base():\n    from .base import *\n"
    Path("config.py").write_text((lazy if "import " in text else '_base_ = "base.py"\n') + text)
    cfg = Config.fromfile("config.py")
    cfg.merge_from_dict({key: DictAction._parse_iterable(word) for key, word in options})
    with contextlib.redirect_stderr(io.StringIO()) as said:
        hooks = Runner.from_cfg(cfg).hooks
    assert [type(hook).__name__ for hook in hooks].count("EMAHook") == 1
    ours = "".join(line for line in said.getvalue().splitlines() if "safe-dist" in line)
    return [hook._settings for hook in hooks if type(hook).__name__ == "SafeDistHook"], ours


def write_the_key_each_way(rank):
    from mmengine.runner import Runner

    # These take most of the time that a runner needs to be built.
    Runner._log_env = Runner.dump_config = lambda *_: None

    for text in ("", "safe_dist = False", "safe_dist = None", "import os"):
        assert hooks_from(text) == ([], "")
    assert hooks_from("import safe_dist") == ([], "")
    assert hooks_from("safe_dist = False", base=KEY) == ([], "")
    assert hooks_from("", base=KEY, options=[("safe_dist", "off")]) == ([], "")
    hooks, said = hooks_from("safe_dist = 2.5")
    assert not hooks and "safe_dist=2.5 is not a dict of settings" in said
    hooks, said = hooks_from("", options=[("safedist.timeout", "7m")])
    assert not hooks and "'safedist'; did you mean 'safe_dist'?" in said
    assert "safe_dist_mmengine" not in sys.modules

    for text in ("safe_dist = dict()", "safe_dist = True", "safe_dist = dict(_delete_=True)"):
        assert hooks_from(text) == ([{}], "")
    assert hooks_from("", options=[("safe_dist", "true")]) == ([{}], "")
    both = ([{"timeout": "7m", "grace": 3}], "")
    assert hooks_from("safe_dist = dict(grace=3)", base=KEY) == both
    assert hooks_from("import os\nsafe_dist.update(grace=3)", base=KEY) == both
    assert hooks_from("", base=KEY, options=[("safe_dist.grace", "3")]) == both
    hook = 'dict(type="SafeDistHook", timeout="1m", grace=3)'
    assert hooks_from(f"{KEY}default_hooks = dict(watch={hook})") == both
    assert hooks_from(f"{KEY}custom_hooks = [*_base_.custom_hooks, {hook}]") == both

    for text, words in (
        ('safe_dist = "7m"', "is not a dict of settings"),
        ('safe_dist = dict(timout="7m")', "did you mean 'timeout'"),
        ('safe_dist = dict(timeout="soon")', "is not a duration"),
        ('safe_dist = dict(type="EMAHook")', "unknown setting 'type'"),
    ):
        with pytest.raises(ValueError, match=words):
            hooks_from(text)


@pytest.mark.patient
def test_each_way_to_write_the_key():
    run(write_the_key_each_way, ranks=1).healthy()
