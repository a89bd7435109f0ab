"""This module finds a call's site quickly: each distinct stack is described only once."""

import threading
from types import CodeType, FrameType

from safe_dist._compat.dispatcher import in_backward
from safe_dist._model.calls import Site
from safe_dist._model.sites import USER_FRAMES, is_the_scripts
from safe_dist._native.interpreter import current_frames
from safe_dist._trace import frames
from safe_dist._trace.branches import with_arms

_DEEPEST = 120
_REMEMBERED = 2048


class KnownSite:
    __slots__ = ("codes", "epoch", "offset", "site")

    def __init__(self, site: Site, codes: list[CodeType]) -> None:
        self.site = site
        self.codes = codes  # They are kept alive, so that their ids in the key stay theirs.
        self.epoch = self.offset = -1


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
        key = [int(backward)]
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
        site = frames.describe_site(stack, backward)
        known = self._known[key] = KnownSite(site if site.via else with_arms(site), codes)
        return known
