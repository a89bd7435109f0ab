"""Look at the whole job while a node has a suspicion. One monitor at a time does, by a lease."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model import codec
from safe_dist._model.protocol import POLL_INTERVAL_S, verdict_within
from safe_dist._model.verdict import Verdict
from safe_dist._monitor.exchange import Exchange
from safe_dist._monitor.gathering import Gatherer
from safe_dist._monitor.investigator import Investigator
from safe_dist._monitor.node import Node
from safe_dist._monitor.rate_limit import ScanRateLimit
from safe_dist._monitor.scan import Responder, Scan
from safe_dist._monitor.scheduling import Wakeup, in_thread
from safe_dist._monitor.store import CutOffError

_VOTE_POLL_S = 0.05


class Coordinator:
    def __init__(
        self,
        node: Node,
        exchange: Exchange,
        responder: Responder,
        announce: Callable[[Verdict], None],
    ) -> None:
        self.investigating = False
        """The ranks have been asked for details."""
        self.has_news = False
        """Something has happened on this node that no scan has covered yet."""
        self.scanning = False
        self._node = node
        self._exchange = exchange
        self._announce = announce
        self._gatherer = Gatherer(node, exchange, responder)
        self._investigator = Investigator()
        self._rate_limit = ScanRateLimit()
        self._wakeup = Wakeup()
        self._concerned = False
        self._waited = 0.0
        self._scanned_at = -math.inf

    def update(self, *, concerned: bool, news: bool, waited: float) -> None:
        """Take in the state of this node, whose oldest wait is `waited` seconds old."""
        self._concerned = concerned
        self._waited = waited
        self.has_news |= news
        if concerned or self._exchange.wants_lease:
            self._wakeup.set()

    async def run(self) -> None:
        exchange = self._exchange
        while True:
            now = self._node.clock()
            may_scan = exchange.lease.held or exchange.cut_off or not exchange.in_use
            remote_news = exchange.lease.held and exchange.changed_at["news"] > self._scanned_at
            if not may_scan:
                self.has_news = self._investigator.concerned = False  # They are the holder's.
            news = self.has_news or remote_news
            wanted = self._concerned or self._investigator.concerned or news
            # A new coordinator would have a full bucket, so this one stays until its own is.
            stays = wanted or not self._rate_limit.is_refilled(now)
            if stays and not exchange.wants_lease:
                exchange.wake()
            exchange.wants_lease = stays
            pause = self._rate_limit.next_scan(news=news, waited=self._waited) - now
            if not stays:
                self._rate_limit = ScanRateLimit()
                await self._wakeup.sleep()
            elif wanted and may_scan and pause <= 0:
                await self._look()
            else:
                await self._wakeup.sleep(pause if 0 < pause < POLL_INTERVAL_S else POLL_INTERVAL_S)

    def _inquiry(self) -> Inquiry:
        exchange = self._exchange
        host_lost = exchange.cut_off and exchange.store.lost and exchange.goodbye is None
        return self._node.inquiry(cut_off=exchange.cut_off, store_host_lost=host_lost)

    async def _look(self) -> None:
        node = self._node
        investigator = self._investigator
        self._scanned_at = node.clock()
        self.scanning = True
        self.has_news = False
        began = time.process_time()
        verdict = None
        with contextlib.suppress(CutOffError):
            verdict = await self._investigate()
        self.scanning = self.investigating = False
        if verdict:
            self._announce(verdict)
            # A scan would share the store with the nodes that are fetching the verdict.
            spreading = 0.05 + (verdict_within(node.world) - 1) / 2
            self._rate_limit.not_before = node.clock() + spreading
        self._gatherer.close_scan()
        self._rate_limit.charge(
            node.clock(),
            nodes=self._gatherer.nodes_answered,
            cpu=min(time.process_time() - began, node.clock() - self._scanned_at),
            waited=investigator.waited,
            due=investigator.due,
        )

    async def _investigate(self) -> Verdict | None:
        clock = self._node.clock
        investigator = self._investigator
        noticed = self._exchange.values["noticed"]
        investigator.noticed |= codec.decode_or_none(tuple[tuple[str, float], ...], noticed) or ()
        heartbeats = await self._gatherer.gather(Scan())
        # The rules can take seconds in a large job, in which the local ranks must still be served.
        outcome: Verdict | Scan | None
        outcome = await in_thread(investigator.review, heartbeats, self._inquiry(), clock())
        self._print_notices()
        while isinstance(outcome, Scan):
            self.investigating = True
            if investigator.voting:
                await asyncio.sleep(_VOTE_POLL_S)
            details = await self._gatherer.gather(outcome)
            inquiry = self._inquiry()
            outcome = await in_thread(investigator.conclude, outcome, details, inquiry, clock())
        return outcome

    def _print_notices(self) -> None:
        investigator = self._investigator
        if investigator.notices and self._exchange.in_use:
            self._exchange.store.put({"noticed": codec.dumps(list(investigator.noticed.items()))})
        while investigator.notices:
            self._node.say(investigator.notices.pop(0))
