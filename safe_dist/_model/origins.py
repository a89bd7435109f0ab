"""This module tells the user's files from torch's, Python's and the frameworks'."""

import os
import re
import sys
import sysconfig
from functools import cache

USER = "user"
TORCH = "torch"
OURS = "safe_dist"
PYTHON = "python"

_FRAMEWORKS = {
    "accelerate": "Accelerate",
    "deepspeed": "DeepSpeed",
    "lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "lightning_utilities": "Lightning",
    "mmengine": "MMEngine",
    "peft": "PEFT",
    "pytorch_lightning": "Lightning",
    "torchmetrics": "TorchMetrics",
    "transformers": "Transformers",
    "trl": "TRL",
}
_PLUMBING = ("absl", "click", "fire", "hydra", "tqdm", "typer", "typing_extensions.py", "wrapt")
_PACKAGES = {"torch": TORCH, **dict.fromkeys(_PLUMBING, PYTHON), **_FRAMEWORKS}

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]([^/\\]+)")
_ADAPTERS = re.compile(r"/(_safe_dist_\w+|safe_dist_mmengine|safe_dist_accelerate)\b")
_TRAINER = re.compile(r"/transformers/train(er|ing_args)\w*\.py")
_GENERATED = re.compile(r"torchinductor_|^<eval_with_key")
_LIKE_TORCHS = re.compile(r"/torch/(_|nn/|distributed/|autograd/|utils/|optim/|amp/|fut|mul)")


def _imported_package(file: str) -> str | None:
    """A package that was built from source lies wherever this process imported it from."""
    for name in _PACKAGES:
        module = sys.modules.get(name)
        start = vars(module).get("__file__") or "" if module else ""
        if start.endswith("__init__.py") and file.startswith(os.path.dirname(start) + os.sep):
            return name
    return None


def is_a_frameworks(file: str) -> bool:
    return origin(file) not in (USER, TORCH, OURS, PYTHON)


@cache
def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


@cache
def origin(file: str) -> str:
    """The origin is one of the constants above, or the name of a framework."""
    path = file.replace("\\", "/")
    if file.startswith(_HOME) or _ADAPTERS.search(path):
        return OURS
    if package := [_imported_package(file), *_INSTALLED.findall(path)][-1]:
        # A model from Transformers says nothing about which loop trains it.
        is_trainer = package == "transformers" and _TRAINER.search(path)
        return "Trainer" if is_trainer else _PACKAGES.get(package, USER)
    # Only a process without torch, which reads another's frames, has to go by the folder's name.
    if _GENERATED.search(path) or ("torch" not in sys.modules and _LIKE_TORCHS.search(path)):
        return TORCH
    return PYTHON if file.startswith((_STANDARD, "<frozen")) else USER
