"""This module finds a call's site quickly: each distinct stack is described only once."""

import threading
from types import CodeType, FrameType

from safe_dist._compat.callers import Caller
from safe_dist._compat.dispatcher import in_backward
from safe_dist._model.calls import Site
from safe_dist._model.sites import USER_FRAMES, is_the_scripts
from safe_dist._native.interpreter import current_frames
from safe_dist._trace import frames
from safe_dist._trace.serving import caller_of, micro_batches, served

_DEEPEST = 120
_REMEMBERED = 2048


class KnownSite:
    __slots__ = ("caller", "codes", "depth", "epoch", "offset", "site")

    def __init__(self, site: Site, codes: list[CodeType]) -> None:
        self.site = site
        self.codes = codes  # They are kept alive, so that their ids in the key stay theirs.
        self.epoch = self.offset = -1
        self.depth = 0
        self.caller: Caller | None = None
        """The frame at that depth knows what the call serves."""
        for depth, code in enumerate(codes[:_DEEPEST]):
            if caller := caller_of(code):
                self.depth = depth
                self.caller = caller
                break

    def serves(self, frame: FrameType | None) -> str:
        for _ in range(self.depth):
            frame = frame and frame.f_back
        return served(frame, self.caller) if frame and self.caller else ""


def _own_thread() -> str:
    """Autograd's threads and the backend's are unknown to Python, and work for the script's."""
    others = (t for t in threading.enumerate() if t is not threading.main_thread())
    started = (t for t in others if not isinstance(t, threading._DummyThread))
    return next((t.name for t in started if t.ident == threading.get_ident()), "")[:60]


class _IsUser(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        self[file] = is_the_scripts(file)
        return self[file]


class Sites:
    """Any thread that makes a call uses this. A lost update only costs a second description."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], KnownSite] = {}
        self._is_user = _IsUser()
        self._main = threading.main_thread().ident or 0

    def find(self, top: FrameType | None) -> KnownSite:
        backward = in_backward()
        key = [int(backward), threading.get_ident()]
        users = 0
        tops = [top]
        is_user = self._is_user
        # The list grows by one on a device's autograd thread, which has none of the user's frames.
        for frame in tops:
            for _ in range(_DEEPEST):
                if frame is None or users == USER_FRAMES:
                    break
                code = frame.f_code
                key += id(code), frame.f_lasti
                users += is_user[code.co_filename]
                frame = frame.f_back
            if backward and not users and len(tops) == 1 and threading.get_ident() != self._main:
                tops.append(current_frames().get(self._main))
        return self._known.get(tuple(key)) or self._learn(tuple(key), tops, backward)

    def _learn(
        self, key: tuple[int, ...], tops: list[FrameType | None], backward: bool
    ) -> KnownSite:
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        codes = []
        for frame in tops:
            while frame is not None:
                codes.append(frame.f_code)
                frame = frame.f_back
        stack = (raw for top in tops for raw in frames.walk(top))
        site = frames.describe_site(stack, backward)._replace(thread=_own_thread())
        micro_batches.watch()
        known = self._known[key] = KnownSite(site, codes)
        return known
