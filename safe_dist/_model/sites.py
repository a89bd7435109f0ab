"""This module turns a stack into a site: the user's frames, and what a library was doing."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist._model.calls import Frame, FrameworkFunction, Site
from safe_dist._model.origins import OURS, PYTHON, TORCH, USER, installed_package, origin

USER_FRAMES = 6
_INSTALLED_FRAMES = 3


class Raw(NamedTuple):
    file: str
    line: int
    function: str


def _bare(raw: Raw) -> Frame:
    return Frame(*raw)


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
_STARTS_A_CHILD = ("multiprocessing/spawn.py", "multiprocessing\\spawn.py")
"""Above this lies only the one-line command that multiprocessing started Python with."""


def is_the_scripts(file: str) -> bool:
    """A walk up a stack ends once it has `USER_FRAMES` of these."""
    return origin(file) == USER and not installed_package(file)


def _shown(users: list[Raw]) -> list[Raw]:
    """An installed package may be the user's own or a library, so it crowds out no other code.

    The script and the innermost installed frames come first, and then the packages take turns.
    """
    seen: Counter[str] = Counter()
    turns = []
    for raw in users:
        if package := installed_package(raw.file):
            seen[package] += 1
        turns.append(seen[package] if seen.total() > _INSTALLED_FRAMES else 0)
    kept = sorted(range(len(users)), key=turns.__getitem__)[:USER_FRAMES]
    return [users[index] for index in sorted(kept)]


def _entry(run: list[Raw]) -> str:
    """This names the outermost public function of these frames, with its framework."""
    name = origin(run[-1].file)
    own = (raw.function for raw in reversed(run) if origin(raw.file) == name)
    public = (f for f in own if not f.startswith(("_", "<", "wrap", "inner", "decorate")))
    return FrameworkFunction(name, next(public, "")).encode()


def describe_site(
    stack: Iterable[Raw], backward: bool = False, frame: Callable[[Raw], Frame] = _bare
) -> Site:
    """The stack begins with its innermost frame."""
    users: list[Raw] = []
    inside: list[Raw] = []
    inner: list[Raw] = []
    frameworks: dict[str, None] = {}
    own = 0
    for raw in stack:
        if raw.function == "_main" and raw.file.endswith(_STARTS_A_CHILD):
            break
        if (kind := origin(raw.file)) == USER:
            users.append(raw)
            own += is_the_scripts(raw.file)
            if own == USER_FRAMES:
                break
        elif kind in (TORCH, OURS):
            if not users and not inner:
                inside.append(raw)
        elif kind != PYTHON:
            frameworks[kind] = None
            if not users:
                inner.append(raw)
    other = (i for i, raw in enumerate(inner) if origin(raw.file) != origin(inner[0].file))
    # Of the framework that the user called, one line says more than two of its helper's.
    entered = [raw for raw in inner[1:] if origin(raw.file) == origin(inner[-1].file)]
    return Site(
        frames=tuple(map(frame, _shown(users))),
        via=_via(inside, backward),
        api=_api(inside),
        framework=_entry(inner[: next(other, len(inner))]) if inner else "",
        inner=tuple(map(frame, inner[:1] + entered[:1])),
        called=_entry(inner) if inner else "",
        frameworks=tuple(frameworks),
    )
