"""One key in the store says which rank leads the investigation."""


class Lease:
    """This is one rank's view of the key. Only the watchdog's thread uses it.

    A rank writes its number into a vacant key, and leads if it then reads that number back. The
    leader writes a new value at every beat, so one that dies lets the key lapse. Where two lead at
    once, the higher gives way.
    """

    def __init__(self, rank: int, lapse: float) -> None:
        self._rank = rank
        self._lapse = lapse
        self.held = False
        self.claimed = False
        self.vacant = True
        self._may_be_in_the_key = False
        self._text = b""
        self._changed = 0.0
        self._renewals = 0

    def renewal(self) -> str:
        self._renewals += 1
        return f"{self._rank}:{self._renewals}"

    def follow(self, text: bytes, wanted: bool, now: float) -> None:
        """If `claimed` is set afterwards, the caller writes a renewal."""
        if text != self._text:
            self._text = text
            self._changed = now
        name = text.partition(b":")[0]
        lapsed = now - self._changed > self._lapse
        holder = int(name) if name.isdigit() and len(name) < 9 and not lapsed else None
        self.vacant = holder is None
        if self.held:
            self.held = holder is None or holder >= self._rank
        else:
            self.held = holder == self._rank
        # A claim goes out with the next batch, and only the batch after that shows who won.
        claims = wanted and self.vacant and not (self.held or self.claimed)
        self._may_be_in_the_key = claims or (self.claimed and self.vacant)
        self.claimed = claims

    def given_up(self) -> bool:
        """This returns whether the caller must empty the key, which would else have to lapse."""
        in_the_key = self.held or self._may_be_in_the_key
        self.held = self.claimed = self._may_be_in_the_key = False
        return in_the_key
