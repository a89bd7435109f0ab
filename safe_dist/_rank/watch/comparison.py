"""A rank compares its digests with its ring peers', which is all that a healthy job gets."""

from collections.abc import Collection, Iterable

from safe_dist._checks import CHECKS
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model.digest import MODULUS
from safe_dist._model.ranks import unpack
from safe_dist._model.snapshot import DESTROYED, GroupState, Snapshot
from safe_dist._rank.trace.groups import RECENT, GroupTrace
from safe_dist._rank.trace.recorder import Recorder

_CENSUSES_FOR_A_FLAG = 2
_NOTED_BY_THE_WATCHDOG = ("non-finite", "job-stalled", "straggler")


class _Flag:
    """A flag asks for a closer look, less and less often while the looks find nothing."""

    def __init__(self, longest_pause: float) -> None:
        self.raised = False
        self._longest = longest_pause
        self._pause = 0.25
        self._next = 0.0

    def raise_at(self, now: float) -> bool:
        self.raised |= now >= self._next
        return self.raised

    def lower(self, now: float) -> None:
        if self.raised:
            self.raised = False
            self._next = now + self._pause
            self._pause = min(2 * self._pause, self._longest)


class Comparison:
    """The watchdog's thread uses this. Any thread may insist, which sets one flag."""

    def __init__(self, recorder: Recorder) -> None:
        self._traces = recorder.traces
        self._calls = _Flag(30)
        self._sites = _Flag(120)
        self._site_gaps: dict[tuple[str, int], int] = {}
        self._training = {
            c.code: _Flag(120) for c in CHECKS if c.code not in _NOTED_BY_THE_WATCHDOG
        }
        self._censuses = 0

    @property
    def disagrees(self) -> bool:
        return any(f.raised for f in (self._calls, self._sites, *self._training.values()))

    def insist(self) -> None:
        self._calls.raised = True

    def counted(self, now: float) -> None:
        """In a large job the leader asks only a few of the ranks that disagree, for them all."""
        self._censuses = self._censuses + 1 if self.disagrees else 0
        if self._censuses > _CENSUSES_FOR_A_FLAG:
            self.answered(now)

    def answered(self, now: float) -> None:
        self._censuses = 0
        self._calls.lower(now)
        self._sites.lower(now)
        for flag in self._training.values():
            flag.lower(now)

    def compare(
        self, peers: Iterable[Snapshot | None], suspicions: Collection[str], now: float
    ) -> None:
        for code in self._training.keys() & suspicions:
            self._training[code].raise_at(now)
        own = {trace.name: trace for trace in self._traces.all if trace.compared}
        for peer in filter(None, peers):
            for state in peer.groups:
                if (trace := own.get(state.name)) and not state.broken:
                    if trace.packed == state.members:
                        self._compare(trace, peer.rank, state, now)
                    elif len(trace.members) > 1 and trace.head.calls and state.calls:
                        self._calls.raise_at(now)

    def _compare(self, trace: GroupTrace, peer: int, state: GroupState, now: float) -> None:
        for position, digest in (*state.marks, (state.calls, state.digest)):
            if position <= trace.head.calls and trace.digest_at(position) not in (None, digest):
                self._calls.raise_at(now)
        if (head := trace.recent[state.calls % RECENT]).calls == state.calls:
            # The gap changes only when the two make one call from different lines.
            gap = (head.site_sum - state.site_sum) % MODULUS
            key = trace.name, peer
            if gap != self._site_gaps.get(key, 0) and self._sites.raise_at(now):
                self._site_gaps[key] = gap


def _is_out_of_date(peer: Snapshot, own: Snapshot) -> bool:
    """Its heartbeat is from before it had a group on which this rank has since made calls."""
    if peer.gone or peer.groups_made > own.groups_made:
        return False
    known = {state.name for state in peer.groups}
    unknown = (s for s in own.groups if s.calls and not s.broken and s.name not in known)
    return any(peer.rank in unpack(state.members) for state in unknown)


def may_leave(
    own: Snapshot, peers: dict[int, Snapshot | None], everyone: bool, inquiry: Inquiry | None = None
) -> bool:
    """This tells whether the last comparison is over, with nothing to report."""
    if own.disagrees or any(not wait.excused for wait in own.waits):
        return False
    if (inquiry or Inquiry()).delays_exit([own, *filter(None, peers.values())]):
        return False
    mine = {(state.name, state.members): state for state in own.groups if not state.broken}
    balances = {key: state.balance for key, state in mine.items()}
    for peer in peers.values():
        # The process may take the store with it, or make torchrun end the others, who are about
        # to find that they need it.
        if peer is None or peer.disagrees or (own.state != DESTROYED and not peer.gone):
            return False
        if _is_out_of_date(peer, own):
            return False
        for state in peer.groups:
            if (same := mine.get(key := (state.name, state.members))) and not state.broken:
                if (same.calls, same.digest) != (state.calls, state.digest):
                    return False
                balances[key] += state.balance
    return not (everyone and any(balances.values()))
