"""One key in the store says which monitor is the coordinator."""


class Lease:
    """One monitor's view of the key.

    A monitor writes its name into a vacant key, and coordinates if it then reads that name back.
    The holder writes a new value at every poll, so one that dies lets the key lapse. Where two
    hold it at once, the higher gives way.
    """

    def __init__(self, name: int, lapse: float) -> None:
        self._name = name
        self._lapse = lapse
        self.held = False
        self.claimed = False
        self.vacant = True
        self._text = b""
        self._changed = 0.0
        self._renewals = 0

    def renewal(self) -> str:
        """Return a value with this monitor's name that it has not written before."""
        self._renewals += 1
        return f"{self._name}:{self._renewals}"

    def follow(self, text: bytes, wanted: bool, now: float) -> str | None:
        """Take in the key's value, and return what to write to it, if anything."""
        if text != self._text:
            self._text = text
            self._changed = now
        name = text.partition(b":")[0]
        lapsed = now - self._changed > self._lapse
        holder = int(name) if name.isdigit() and len(name) < 9 and not lapsed else None
        self.vacant = holder is None
        if self.held:
            self.held = holder is None or holder >= self._name
        else:
            self.held = holder == self._name
        # Only the next read shows who won a claim.
        self.claimed = wanted and self.vacant and not (self.held or self.claimed)
        if self.held and not wanted:
            self.held = False
            return ""
        return self.renewal() if self.held or self.claimed else None
