"""Turn the lines of one log into events."""

from . import blocks, tracebacks
from .evidence import Event, Evidence
from .patterns import DETAIL_KINDS, PATTERNS, Pattern
from .phrases import printable, shorten
from .prefixes import rank_before, time_before

_PATTERNS_BY_CUE: dict[str, list[Pattern]] = {}
for _pattern in PATTERNS:
    _PATTERNS_BY_CUE.setdefault(_pattern.cue, []).append(_pattern)

CUES = tuple(dict.fromkeys([*_PATTERNS_BY_CUE, *tracebacks.CUES, *blocks.CUES]))

_MAX_QUOTE_CHARS = 180
_WATCHDOG = "] Watchdog caught"


class Scanner:
    """Adds the events of one log, whose index is `source`, to the evidence."""

    def __init__(self, evidence: Evidence, source: int) -> None:
        self._evidence = evidence
        self._source = source
        self._tracebacks = tracebacks.Tracebacks(evidence, source)
        self._blocks = blocks.MultilineParser(evidence, source)
        self._unfinished = ""

    def feed(self, number: int, text: str) -> None:
        """Parse the line `text`, whose line number is `number`."""
        events = self._events_in(number, text)
        self._tracebacks.feed(number, text, [e for e in events if e.kind not in DETAIL_KINDS])
        self._blocks.feed(number, text)
        for event in events + self._events_in_split_message(number, text):
            kept = self._evidence.add(event)
            kept.place = kept.place or event.place

    def _events_in_split_message(self, number: int, text: str) -> list[Event]:
        """Return the events of a watchdog message that is split over this line and the one before.

        A single broken line is too little for `wrapping` to infer a terminal's width.
        """
        before = self._unfinished
        self._unfinished = ""
        if _WATCHDOG in text:
            self._unfinished = "" if "Timeout(ms)" in text else text
        elif before and "Timeout(ms)" in before + text:
            return self._events_in(number, before + text.lstrip())
        return []

    def _events_in(self, number: int, text: str) -> list[Event]:
        """Return an event for each match of a pattern in a line."""
        events = []
        for cue, patterns in _PATTERNS_BY_CUE.items():
            if cue not in text:
                continue
            for pattern in patterns:
                for match in pattern.regex.finditer(text):
                    start = match.start()
                    facts = {k: printable(v) for k, v in match.groupdict().items() if v}
                    rank = int(facts["rank"]) if "rank" in facts else rank_before(text, start)
                    quote = shorten(printable(match[0]), _MAX_QUOTE_CHARS)
                    event = Event(
                        pattern.kind, self._source, number, facts=facts, quote=quote, rank=rank
                    )
                    event.time = time_before(text, start)
                    events.append(event)
        return events
