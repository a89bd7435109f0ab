"""NCCL queues its calls on a GPU's streams, and needs a GPU for each rank."""

import os
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safe_dist._backends.generic import ABLE, UNPROVEN, Ability, Backend, Gauges, Ticket
from safe_dist._backends.gpus import visible_gpus
from safe_dist._compat import c10d, cuda, nccl, nvidia
from safe_dist._model.digest import fingerprint

_WORTH_A_DUMP = 0.6
"""Reading the flight recorder's entries keeps the GIL for tens of milliseconds."""
_WORTH_A_SECOND_OPINION = 5.0


def _sharing_allowed() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") not in ("", "0")


def _unseen(subject: str) -> Ability:
    return Ability(obstacle=f"{subject} does not show when NCCL's calls finish")


class Nccl(Backend):
    """A call's `Work` gives a future, which torch's watchdog completes.

    ProcessGroupNCCL returns no `Work` for a synchronous collective. There the flight recorder's
    counter stands in, which holds the number of the group's last call to finish.
    """

    def __init__(self, name: str, *, serves_cpu: bool) -> None:
        super().__init__(name, serves_cpu=serves_cpu)
        self._recorder_id: int | None = None
        self._device = cuda.CURRENT
        self._lowest_message = 0
        self._highest_message = -2
        self._dumped_at: tuple[int, int] | None = None
        self._reached = -1
        self._completion = UNPROVEN

    def bind(self, handle: Any) -> None:
        super().bind(handle)
        self._recorder_id = nccl.recorder_id(handle)
        if not nccl.HAS_OUTCOMES:
            self._completion = _unseen(f"torch {c10d.TORCH_VERSION}")
        elif not nccl.is_torchs_own(handle):
            self._completion = _unseen(type(handle).__name__)
        elif nccl.waits_block():
            self._completion = _unseen("with TORCH_NCCL_BLOCKING_WAIT, torch")
        elif self._recorder_id is None or not nccl.drops_synchronous_work() or nccl.has_recorded():
            self._completion = ABLE

    def prepare(self) -> None:
        nccl.turn_recorder_on()

    @staticmethod
    def default_timeout(spec: object) -> timedelta:
        # A torch without NCCL would warn.
        return c10d.default_timeout(spec) if dist.is_nccl_available() else timedelta(minutes=10)

    def sees_completion(self) -> Ability:
        return self._completion

    def can_unblock(self) -> Ability:
        can_abort = hasattr(self.handle, "abort") or hasattr(self.handle, "_shutdown")
        return ABLE if can_abort else super().can_unblock()

    def holds_back(self, work: Any) -> bool:
        # ProcessGroupNCCL2 holds back only messages, and hands out stand-ins for them.
        return self._recorder_id is not None or work is None or nccl.outcome_of(work) is None

    def ticket(self, work: Any, *, messages: bool) -> Ticket | None:
        if self._completion == UNPROVEN:
            off = _unseen("with the Flight Recorder off, torch")
            self._completion = ABLE if nccl.has_recorded() else off
        if not self._completion.confirmed:
            return None
        if work is None and self._recorder_id is not None and not messages:
            return Ticket(c10d.calls_so_far(self.handle), None, messages=False)
        if work is None or (outcome := nccl.outcome_of(work)) is None:
            self._completion = _unseen("torch")
            return None
        number = nccl.number_of(work) or 0
        if messages:
            self._highest_message = max(self._highest_message, number)
        return Ticket(number, outcome, messages=messages)

    def finished(self, tickets: Collection[Ticket]) -> set[Ticket]:
        if self._recorder_id is None and nccl.has_failed(self.handle):
            # ProcessGroupNCCL2 ends the process after a link error, so the script has aborted it.
            return set(tickets)
        done = {ticket for ticket in tickets if ticket.outcome and ticket.outcome.done()}
        if any(ticket.messages for ticket in done):
            self._lowest_message = min(ticket.number for ticket in tickets if ticket.messages)
            self._dumped_at = None
        if done and self._reached < 0:
            self.reached()
        counted = [ticket for ticket in tickets if not ticket.outcome]
        if counted and self._recorder_id is not None:
            done.update(self._counted(counted, self._recorder_id))
        return done

    def reached(self) -> int:
        if self._recorder_id is not None:
            self._believes(nccl.last_completed(self._recorder_id))
        return self._reached

    def _believes(self, last: int) -> bool:
        # Messages are numbered apart from collectives, and one may be finishing at this moment.
        if clear := not self._lowest_message <= last <= self._highest_message + 1 or last < 0:
            self._reached = max(self._reached, last)
            self.counter_moves = self._reached >= 0
        return clear

    def _counted(self, tickets: list[Ticket], uid: int) -> list[Ticket]:
        last = nccl.last_completed(uid)
        now = time.monotonic()
        if self._believes(last):
            # The counter goes back, and stays, if torch sees two calls finish in the wrong order.
            front = min(tickets, key=lambda ticket: ticket.number)
            stuck = front.number > self._reached and now - front.issued > _WORTH_A_SECOND_OPINION
            if stuck and self._dumped_at != (last, front.number):
                self._dumped_at = last, front.number
                states = nccl.collectives(uid, self._device)
                self._reached = max([self._reached, *filter(states.get, states)])
            return [ticket for ticket in tickets if ticket.number <= self._reached]
        old = [ticket for ticket in tickets if now - ticket.issued > _WORTH_A_DUMP]
        # If a collective with the counter's own number finishes, the counter does not show it.
        unsure = any(ticket.number == last for ticket in old)
        seen = last, max((ticket.number for ticket in old), default=0)
        if not old or (seen == self._dumped_at and not unsure):
            return []
        self._dumped_at = seen
        states = nccl.collectives(uid, self._device)
        for ticket in old:
            ticket.issued = now
        return [ticket for ticket in tickets if states.get(ticket.number, True)]

    def stream(self) -> int:
        return cuda.current_stream(self._device)

    def failure(self) -> str:
        if self._recorder_id is None or not nccl.has_failed(self.handle):
            return ""
        return f"NCCL says: {nvidia.last_nccl_error() or 'the communicator has failed'}"

    def flight_record(self) -> bytes | None:
        recorded = self._recorder_id is not None and nccl.has_recorded()
        return nccl.dump(self._device) if recorded else None

    def gpu_at(self, device: Any) -> str | None:
        if device.type != "cuda" or device.index is None:
            return None
        self._device = device.index
        if self._recorder_id is not None:
            is_capturing, stream = cuda.gauges(device.index)
            self.gauges = Gauges(is_capturing, c10d.counter_of(self.handle), stream)
        return "" if _sharing_allowed() else cuda.uuid_of(device.index)

    def gpu_index(self) -> int | None:
        return None if self._device == cuda.CURRENT else self._device

    def gpu_host(self) -> str:
        return f"{fingerprint(nccl.host_id()):x}"

    def visible_gpus(self) -> tuple[str, ...] | None:
        if _sharing_allowed():
            return None
        return visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), cuda.machine_gpus())

    def facts(self) -> dict[str, str]:
        return {"the NCCL version": nccl.version()}
