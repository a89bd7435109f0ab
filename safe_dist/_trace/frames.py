"""This module tells the user's frames from the libraries', and names what a library was doing."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from traceback import format_exception_only
from types import FrameType, TracebackType
from typing import NamedTuple

from safe_dist._model.calls import Frame, Site
from safe_dist._model.snapshot import Handled, Stack
from safe_dist._trace import source


class Raw(NamedTuple):
    file: str
    line: int
    function: str


USER = "user"
TORCH = "torch"
OURS = "safe_dist"
PYTHON = "python"
USER_FRAMES = 6

_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"-packages/([^/]+)")
_ADAPTERS = re.compile(r"/(_safe_dist_\w+|safe_dist_mmengine|safe_dist_accelerate)\b")
_TORCHS = re.compile(
    r"/torch/(_|nn/|distributed/|autograd/|utils/|optim/|amp/|fut|mul)|torchinductor_"
)
_FRAMEWORKS = {
    "accelerate": "Accelerate",
    "deepspeed": "DeepSpeed",
    "lightning": "Lightning",
    "lightning_fabric": "Lightning",
    "lightning_utilities": "Lightning",
    "mmengine": "MMEngine",
    "pytorch_lightning": "Lightning",
    "transformers": "Transformers",
}


@cache
def origin(file: str) -> str:
    """The origin is one of the constants above, or the name of a framework."""
    path = file.replace("\\", "/")
    if file.startswith(_HOME) or _ADAPTERS.search(path):
        return OURS
    if installed := _INSTALLED.findall(path):
        known = {"torch": TORCH, "tqdm": PYTHON, "typing_extensions.py": PYTHON, **_FRAMEWORKS}
        return known.get(installed[-1], USER)
    if _TORCHS.search(path) or path.startswith("<eval_with_key"):
        return TORCH
    return PYTHON if file.startswith((_STANDARD, "<frozen")) else USER


def _saves(raw: Raw) -> bool:
    path = raw.file.replace("\\", "/")
    if "/torch/distributed/checkpoint/" in path:
        return True
    writes = "/torch/serialization.py" in path or "/safetensors/" in path
    # A framework's save is several of torch's, with work in between.
    return "save" in raw.function and (writes or origin(raw.file) in _FRAMEWORKS.values())


def is_saving(stack: Iterable[Raw]) -> bool:
    return any(map(_saves, stack))


def walk(frame: FrameType | None) -> Iterator[Raw]:
    while frame is not None:
        yield Raw(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        frame = frame.f_back


def walk_traceback(traceback: TracebackType | None) -> list[Raw]:
    frames: list[Raw] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not frames:
            frames = list(walk(traceback.tb_frame.f_back))
        frames.insert(0, Raw(code.co_filename, traceback.tb_lineno or 0, code.co_name))
        traceback = traceback.tb_next
    return frames


def text(raw: Raw) -> str:
    return "".join(source.lines(raw.file)[raw.line - 1 : raw.line]).strip()[:160]


def _frame(raw: Raw) -> Frame:
    return Frame(raw.file.removeprefix(source.START), raw.line, raw.function, text(raw))


def _via(inside: list[Raw], backward: bool) -> str:
    def called(folder: str, *functions: str) -> bool:
        return any(
            folder in file.replace("\\", "/") and (not functions or function in functions)
            for file, _, function in inside
        )

    ddp = "parallel/distributed.py"
    if called("algorithms/join.py", "__exit__"):
        return "ddp-join"
    if called(ddp, "__init__"):
        return "ddp-init"
    if called(ddp, "_sync_buffers", "_sync_module_buffers"):
        return "ddp-buffers"
    if called(ddp, "_pre_forward", "_post_forward"):
        return "ddp-forward"
    if called("distributed/checkpoint/") or any("state_dict" in name for *_, name in inside):
        return "state-dict"
    if called("", "full_tensor"):
        return "full-tensor"
    if called("fsdp/"):
        return "fsdp-backward" if backward else "fsdp"
    if called("nn/modules/_functions.py"):
        return "sync-batch-norm"
    if called("distributed/tensor/") or called("distributed/_tensor/"):
        return "dtensor"
    # The reducer is C++, so its calls have no Python frame above the autograd engine's.
    if backward and (called("ddp_comm_hooks") or not called("torch/distributed/")):
        return "backward" if called("_functorch/") else "ddp-backward"
    if called("torchinductor_") or called("<eval_with_key"):
        return "compiled"
    return "backward" if backward else ""


def _api(inside: list[Raw]) -> str:
    """This names the outermost of torch's or safe_dist's public functions."""
    for file, _, function in reversed(inside):
        public = file.endswith("distributed_c10d.py") and not function.startswith(("_", "<"))
        if public or (origin(file) == OURS and function in _GUARDS):
            return function
    return ""


_GUARDS = ("any_rank", "all_ranks", "check_same")


def describe_site(stack: Iterable[Raw], backward: bool = False) -> Site:
    users: list[Raw] = []
    inside: list[Raw] = []
    inner: list[Raw] = []
    for raw in stack:
        if (kind := origin(raw.file)) == USER:
            users.append(raw)
            if len(users) == USER_FRAMES:
                break
        elif not users and kind in (TORCH, OURS):
            if not inner:
                inside.append(raw)
        elif not users and kind != PYTHON:
            inner.append(raw)
    framework = ""
    if inner:
        # The report names the function by which the innermost framework was entered.
        name = origin(inner[0].file)
        run = next((i for i, raw in enumerate(inner) if origin(raw.file) != name), len(inner))
        public = [f for *_, f in inner[:run] if not f.startswith(("_", "<", "wrapper", "inner"))]
        framework = f"{name}'s {public[-1]}" if public else name
    return Site(
        frames=tuple(map(_frame, users)),
        via=_via(inside, backward),
        api=_api(inside),
        framework=framework,
        inner=tuple(map(_frame, inner[:2])),
    )


def here() -> Site:
    return describe_site(walk(sys._getframe()))


def describe_stack(owner: str, stack: list[Raw]) -> Stack:
    site = describe_site(stack)
    first_shown = next(
        (i for i, raw in enumerate(stack) if origin(raw.file) not in (TORCH, OURS, PYTHON)),
        len(stack),
    )
    inside = [raw for raw in stack[:first_shown] if origin(raw.file) != OURS]
    called = ""
    if inside:
        file, _, function = inside[-1] if site.frames else inside[0]
        module = os.path.basename(file.removesuffix("__init__.py").rstrip("/\\"))
        called = f"{module.removesuffix('.py').strip('<>').removeprefix('frozen ')}.{function}"
        if any(file.endswith("dataloader.py") for file, *_ in inside):
            called = "the DataLoader"
    return Stack(owner, site.inner + site.frames, called)


def describe_exception(error: BaseException) -> Handled:
    text = "".join(format_exception_only(error)).strip()
    lines = [line[:600] for line in text.splitlines() if line.strip(" ^~")]
    if len(lines) > 6 and "Traceback (most recent call last)" in text:
        # A loader worker's or a subprocess's error comes inside the message, and ends it.
        lines[1:-3] = ["..."]
    site = describe_site(walk_traceback(error.__traceback__))
    return Handled("\n".join(lines[:6])[:900], site)
