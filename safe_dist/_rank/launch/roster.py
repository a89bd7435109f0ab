"""Bring each process's `RankInfo` to rank 0.

A store hands out a value only whole. So a line of the roster just names the key of an info, which
rank 0 then reads once.
"""

import re
import uuid

from safe_dist._model import codec
from safe_dist._model.digest import fingerprint
from safe_dist._model.rank_info import RankInfo
from safe_dist._store.client import StoreClient

_LINE_PATTERN = re.compile(rb"\d+\.[0-9a-f]{8}")


def key(run: str) -> str:
    return f"{run}/roster"


def join(client: StoreClient, run: str, info: RankInfo, usual_facts: int) -> None:
    """Post a rank's info, without its facts if their fingerprint is rank 0's, `usual_facts`."""
    if fingerprint(info.facts) == usual_facts:
        info = info._replace(facts=())
    name = f"{info.rank}.{uuid.uuid4().hex[:8]}"
    client.put({f"{key(run)}/{name}": codec.dumps(info)})
    client.append(key(run), name + "\n")


class Roster:
    """The infos that rank 0 has read so far."""

    def __init__(self, client: StoreClient, run: str, own: RankInfo) -> None:
        self._client = client
        self._key = key(run)
        self._own = own
        self._infos = {own: None}
        self._read = 0

    @property
    def infos(self) -> list[RankInfo]:
        return list(self._infos)

    def update(self, roster: bytes) -> bool:
        """Read the infos that the roster's new lines name, and return whether there were any."""
        whole = roster.rfind(b"\n") + 1
        lines = roster[self._read : whole].splitlines()
        self._read = whole
        keys = [f"{self._key}/{line.decode()}" for line in lines if _LINE_PATTERN.fullmatch(line)]
        texts = self._client.read(keys)
        self._client.put(dict.fromkeys(keys, ""))
        for text in texts:
            if info := codec.decode_or_none(RankInfo, text):
                self._infos[info._replace(facts=info.facts or self._own.facts)] = None
        return bool(lines)
