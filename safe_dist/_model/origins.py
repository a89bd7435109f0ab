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

FRAMEWORKS = {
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
_PACKAGES = {"torch": TORCH, **dict.fromkeys(_PLUMBING, PYTHON), **FRAMEWORKS}

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\]([^/\\]+)")
_ADAPTERS = re.compile(r"/(_safe_dist_\w+|safe_dist_mmengine|safe_dist_accelerate)\b")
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


@cache
def is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


@cache
def origin(file: str) -> str:
    """The origin is one of the constants above, or the name of a framework."""
    path = file.replace("\\", "/")
    if file.startswith(_HOME) or _ADAPTERS.search(path):
        return OURS
    if installed := _INSTALLED.findall(path):
        return _PACKAGES.get(installed[-1], USER)
    if package := _imported_package(file):
        return _PACKAGES[package]
    # Only a process without torch, which reads another's frames, has to go by the folder's name.
    if _GENERATED.search(path) or ("torch" not in sys.modules and _LIKE_TORCHS.search(path)):
        return TORCH
    return PYTHON if file.startswith((_STANDARD, "<frozen")) else USER
