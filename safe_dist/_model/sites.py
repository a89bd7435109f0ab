"""Turn a stack into a `Site`: the user's frames, and what a library was doing."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from safe_dist._model.calls import Frame, FrameworkFunction, Site
from safe_dist._model.origins import OURS, PYTHON, TORCH, USER, installed_package, origin

USER_FRAMES = 6
_MAX_INSTALLED_FRAMES = 3


class Raw(NamedTuple):
    """A stack frame without its source text."""

    file: str
    line: int
    function: str


def _bare_frame(raw: Raw) -> Frame:
    """Return a `Frame` with no source text or branches."""
    return Frame(*raw)


def _via(inside: list[Raw], backward: bool) -> str:
    """Return the part of torch that made a call, such as `ddp-backward`, from torch's frames."""

    def called(folder: str, *functions: str) -> bool:
        """Return whether a frame is in `folder`, and in one of `functions` if any are given."""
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
    """Return the name of the outermost public function of torch or safe_dist, or ""."""
    for file, _, function in reversed(inside):
        public = file.endswith("distributed_c10d.py") and not function.startswith(("_", "<"))
        if public or (origin(file) == OURS and function in _GUARD_FUNCTIONS):
            return function
    return ""


_GUARD_FUNCTIONS = ("any_rank", "all_ranks", "check_same")
_SPAWN_FILES = ("multiprocessing/spawn.py", "multiprocessing\\spawn.py")
"""Above this file lies only the one-line command that multiprocessing started Python with."""


def is_the_scripts(file: str) -> bool:
    """Return whether a file is the user's own code, outside site-packages."""
    return origin(file) == USER and not installed_package(file)


def _frames_to_show(users: list[Raw]) -> list[Raw]:
    """Choose up to `USER_FRAMES` of the user's frames to show.

    An installed package may be the user's own or a library, so it crowds out no other code. The
    script and the innermost installed frames come first, and then the packages take turns.
    """
    seen: Counter[str] = Counter()
    turns = []
    for raw in users:
        if package := installed_package(raw.file):
            seen[package] += 1
        turns.append(seen[package] if seen.total() > _MAX_INSTALLED_FRAMES else 0)
    kept = sorted(range(len(users)), key=turns.__getitem__)[:USER_FRAMES]
    return [users[index] for index in sorted(kept)]


def _entry_point(run: list[Raw]) -> str:
    """Return the frames' outermost public function and its framework, encoded for a `Site`."""
    name = origin(run[-1].file)
    own = (raw.function for raw in reversed(run) if origin(raw.file) == name)
    public = (f for f in own if not f.startswith(("_", "<", "wrap", "inner", "decorate")))
    return FrameworkFunction(name, next(public, "")).encode()


def describe_site(
    stack: Iterable[Raw], backward: bool = False, frame: Callable[[Raw], Frame] = _bare_frame
) -> Site:
    """Return the `Site` of a stack that begins with its innermost frame.

    `frame` converts the frames that are kept, and may add their source text.
    """
    users: list[Raw] = []
    inside: list[Raw] = []
    inner: list[Raw] = []
    frameworks: dict[str, None] = {}
    own = 0
    for raw in stack:
        if raw.function == "_main" and raw.file.endswith(_SPAWN_FILES):
            break
        if (kind := origin(raw.file)) == USER:
            users.append(raw)
            if is_the_scripts(raw.file):
                own += 1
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
        frames=tuple(map(frame, _frames_to_show(users))),
        via=_via(inside, backward),
        api=_api(inside),
        framework=_entry_point(inner[: next(other, len(inner))]) if inner else "",
        inner=tuple(map(frame, inner[:1] + entered[:1])),
        called=_entry_point(inner) if inner else "",
        frameworks=tuple(frameworks),
    )
