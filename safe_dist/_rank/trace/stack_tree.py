"""A radix tree of stacks, which recognises a known stack without building a key for it."""

from collections.abc import Hashable
from types import CodeType, FrameType
from typing import Any

Step = tuple[CodeType, int]
"""A frame's code and instruction. Holding the code keeps its id unique."""
Forks = dict[Hashable, tuple[tuple[Step, ...], Any]]
"""The next frame selects a run of steps, which ends in more forks or in a leaf."""


def step_of(frame: FrameType) -> Step:
    return frame.f_code, frame.f_lasti


def look_up(forks: Any, frame: Any) -> Any:
    """Return the leaf for the stack whose top is `frame`, or None."""
    try:
        while type(forks) is dict:
            steps, forks = forks[frame and (id(frame.f_code), frame.f_lasti)]
            for code, instruction in steps:
                if frame.f_lasti != instruction or frame.f_code is not code:
                    return None
                frame = frame.f_back
    except (KeyError, AttributeError):  # No known stack goes on like this one, or ends here.
        return None
    return forks


def insert(forks: Forks, steps: tuple[Step, ...], leaf: object, *, whole: bool) -> None:
    """Map to `leaf` every stack that begins with `steps` or, if `whole`, consists of them."""
    if not steps:
        forks[None] = (), leaf
        return
    if (key := _key(steps[0])) not in forks:
        forks[key] = steps, {None: ((), leaf)} if whole else leaf
        return
    known, ending = forks[key]
    pairs = enumerate(zip(known, steps, strict=False))
    shared = next((n for n, (a, b) in pairs if _key(a) != _key(b)), min(len(known), len(steps)))
    if shared < len(known):
        ending = {_key(known[shared]): (known[shared:], ending)}
        forks[key] = known[:shared], ending
    if type(ending) is dict:
        insert(ending, steps[shared:], leaf, whole=whole)


def _key(step: Step) -> Hashable:
    return id(step[0]), step[1]
