"""This module walks this process's stacks, and describes them with their source."""

import os
import sys
from collections.abc import Iterable, Iterator
from traceback import format_exception_only
from types import FrameType, TracebackType

from safe_dist._model import sites
from safe_dist._model.calls import Frame, Site
from safe_dist._model.origins import FRAMEWORKS, OURS, PYTHON, TORCH, USER, origin
from safe_dist._model.sites import Raw
from safe_dist._model.snapshot import Handled, Stack
from safe_dist._trace import source

__all__ = ["OURS", "TORCH", "USER", "Raw", "origin"]


def _saves(raw: Raw) -> bool:
    path = raw.file.replace("\\", "/")
    if "/torch/distributed/checkpoint/" in path:
        return True
    writes = "/torch/serialization.py" in path or "/safetensors/" in path
    # A framework's save is several of torch's, with work in between.
    return "save" in raw.function and (writes or origin(raw.file) in FRAMEWORKS.values())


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


def describe_site(stack: Iterable[Raw], backward: bool = False) -> Site:
    return sites.describe_site(stack, backward, _frame)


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
    return Stack(owner, site.frames + site.inner, called)


def describe_exception(error: BaseException) -> Handled:
    text = "".join(format_exception_only(error)).strip()
    lines = [line[:600] for line in text.splitlines() if line.strip(" ^~")]
    if len(lines) > 6 and "Traceback (most recent call last)" in text:
        # A loader worker's or a subprocess's error comes inside the message, and ends it.
        lines[1:-3] = ["..."]
    site = describe_site(walk_traceback(error.__traceback__))
    return Handled("\n".join(lines[:6])[:900], site)
