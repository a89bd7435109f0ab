"""`strict`: each call is compared with the other ranks' before the backend sees it.

A rank adds its call to those already posted for that position, and refuses to go on if any
differs. Since the later of two ranks always sees the earlier, a mismatched pair never meets in the
backend, and nobody has to wait: asynchronous code keeps its order.
"""

import time
from collections.abc import Callable

from safe_dist._diagnose.mismatch import compatible
from safe_dist._model import codec
from safe_dist._model.calls import NONE, Operation
from safe_dist._trace.pending import Call
from safe_dist._watch.board import Board

_KEPT = 256
_PATIENCE = 2.0


def agrees(
    board: Board, run: str, call: Call, synchronous: bool, stop: Callable[[], object]
) -> bool:
    what, lane = call.description, call.description.lane
    prefix, rank = f"{run}/strict/{lane.name}/", lane.members[lane.index]
    key = f"{prefix}{call.position}"
    if what.posted is None:
        what.posted = codec.dumps(what.operation._replace(shape=())).encode()
    board.append(key, f"{rank} {what.posted.decode()}\n")
    # These return before every rank has begun, so a latecomer's refusal would come too late. The
    # wait is bounded, because correct code can depend on their returning.
    waits = synchronous and (lane.on_device or what.operation.root != NONE)
    deadline, pause = time.monotonic() + _PATIENCE * waits, 0.00005
    while True:
        posted = [line.partition(b" ") for line in board.read([key])[0].splitlines()]
        if what.operation.sends or any(text != what.posted for *_, text in posted):
            calls = {
                int(name): operation
                for name, _, text in posted
                if name.isdigit() and (operation := codec.decode_or_none(Operation, text))
            }
            if not compatible(lane.members, calls):
                return False
        if len(posted) >= len(lane.members) or time.monotonic() >= deadline or stop():
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    # Everyone has reached this position, so nobody still reads one that far back.
    if len(posted) == len(lane.members) and posted[-1][0] == b"%d" % rank and call.position > _KEPT:
        board.delete(f"{prefix}{call.position - _KEPT}")
    return True
