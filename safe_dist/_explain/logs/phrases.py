"""Clean up a log's text and operation names for display."""

import re

# Real escapes, and colour codes as `cat -v` and syslog spell them.
_ESCAPE = re.compile(
    r"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\r\n]{0,500}(?:\x07|\x1b\\)|[()][0-B])"
)
_SPELLED_ESCAPE = re.compile(r"(?:\^\[|#033)\[[0-9;]{0,40}[mKA]")
_MAX_LISTED = 4
_OPERATIONS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "allgather_base": "all_gather_into_tensor",
    "reduce_scatter_base": "reduce_scatter_tensor",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "broadcast_coalesced": "broadcast",
    "allreduce_coalesced": "coalesced all_reduce",
    "allgather_coalesced": "coalesced all_gather",
    "reduce_scatter_coalesced": "coalesced reduce_scatter",
    "coalesced": "a batch of calls",
    "": "a collective",
}


def without_escapes(text: str) -> str:
    """Remove ANSI escape sequences, including those spelled out as `^[` or `#033`."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", text)
    if "^[[" in text or "#033[" in text:
        text = _SPELLED_ESCAPE.sub("", text)
    return text


def printable(text: str) -> str:
    """Strip escapes and control characters, so that a log's text cannot drive the terminal."""
    if not text.isprintable():
        spaced = without_escapes(text).replace("\t", " ").replace("\xa0", " ")
        text = "".join(char for char in spaced if char.isprintable())
    return text.strip()


def shorten(text: str, limit: int) -> str:
    """Cut text to `limit` characters, ending in `...` if it was longer."""
    return text if len(text) <= limit else text[: limit - 3].rstrip() + "..."


def format_bytes(size: float) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def first_few(statements: list[str]) -> list[str]:
    """Return the first few statements, with a count of the rest."""
    hidden = len(statements) - _MAX_LISTED
    return statements if hidden <= 1 else [*statements[:_MAX_LISTED], f"and {hidden} more"]


def operation(logged: str) -> str:
    """Return the name that the user knows for an operation as torch logs it."""
    name = logged.lower().strip("_")
    return _OPERATIONS.get(name, name)
