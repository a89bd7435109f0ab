"""The user's own frames come first, wherever their code and their framework lie."""

import importlib.util
import sys
from pathlib import Path

import pytest
from jobs import run, scratch_folder

from safe_dist._model.origins import origin
from safe_dist._model.sites import Raw, describe_site

SITE = "/env/lib/python3.11/site-packages"
TRAIN = """
import torch
from mmengine.dist import all_reduce, barrier

def report(loss):
    all_reduce(loss)

def main(rank):
    if rank == 0:
        report(torch.ones(1))
    barrier()
"""


@pytest.mark.skipif(not importlib.util.find_spec("mmengine"), reason="needs MMEngine")
@pytest.mark.parametrize(
    ("script", "framework"),
    [
        ("project/torch/utils/train.py", "target"),
        ("env/site-packages/project/torch/distributed/train.py", "env/site-packages"),
        ("mmengine/tools/train.py", "mmengine"),
        ("project/train.py", "env/site-packages/launcher/vendored"),
    ],
    ids=["torch folder and --target", "installed", "source checkout", "vendored"],
)
@pytest.mark.patient
def test_a_report_shows_the_users_lines_and_the_frameworks_fix(script, framework):
    def body(rank, script, framework):
        import runpy

        sys.path.insert(0, framework)
        main = runpy.run_path(script)["main"]
        assert sys.modules["mmengine"].__file__.startswith(framework)
        main(rank)

    root = scratch_folder()
    for folder in ((root / script).parent, root / framework):
        folder.mkdir(parents=True, exist_ok=True)
    (root / script).write_text(TRAIN)
    installed = Path(importlib.util.find_spec("mmengine").origin).parent
    (root / framework / "mmengine").symlink_to(installed)
    outcome = run(body, args=[str(root / script), str(root / framework)])
    words = ("`if rank == 0`", "MMEngine's all_reduce at", "train.py:6", "take @master_only")
    text = outcome.stopped("collective-mismatch", [0], *words)["text"]
    assert text.index("all_reduce(loss)") < text.index("report(torch.ones(1))")
    assert text.index("report(torch.ones(1))") < text.index("dist/dist.py")


def shown(*files):
    stack = [Raw(file, line, "step") for line, file in enumerate(files)]
    return [frame.file for frame in describe_site(stack).frames]


def test_a_deep_library_crowds_out_neither_the_script_nor_the_users_package():
    library = f"{SITE}/timm/layers.py"
    own = f"{SITE}/project/train.py"
    script = "/home/me/main.py"
    assert shown(*[library] * 9, own, own, script) == [*[library] * 3, own, own, script]
    assert shown(*[library] * 9, *[script] * 5) == [*[library] * 3, *[script] * 3]
    assert shown(*[library] * 9, script) == [*[library] * 5, script]
    assert shown(*[own] * 9) == [own] * 6


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (f"{SITE}/lightning/fabric/fabric.py", "Fabric"),
        (f"{SITE}/lightning_fabric/wrappers.py", "Fabric"),
        (f"{SITE}/lightning/fabric/utilities/distributed.py", "Lightning"),
        (f"{SITE}/lightning_utilities/core/rank_zero.py", "Lightning"),
        (f"{SITE}/lightning_utilities/core/apply_func.py", "python"),
        (f"{SITE}/transformers/trainer.py", "Trainer"),
        (f"{SITE}/transformers/models/bert/modeling_bert.py", "Transformers"),
        (f"{SITE}/typing_extensions.py", "python"),
        (f"{SITE}/project/lightning/module.py", "user"),
        (r"C:\env\Lib\site-packages\accelerate\state.py", "Accelerate"),
        ("/home/me/lightning/train.py", "user"),
    ],
)
def test_a_files_origin(file, expected):
    assert origin(file) == expected


def test_a_process_without_torch_tells_a_torch_checkout_from_a_folder_of_that_name(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert origin.__wrapped__("/src/pytorch/torch/utils/data/dataloader.py") == "torch"
    assert origin.__wrapped__("/home/me/torch/utils/train.py") == "user"
