"""The start-up line and the adapters share this module: the switch, and their lines of output.

Every Python program pays for it, so it imports only what the interpreter has already loaded.
"""

import os
import sys

_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "no", "n", "off"), False),
}


def parse_switch(value: object) -> "bool | None":
    """The result is None for anything that is not a switch."""
    return _SWITCH_WORDS.get(str(value).strip().lower())


def switch() -> "bool | None":
    """The result is what `SAFE_DIST` says, or None if it says neither yes nor no."""
    return parse_switch(os.environ.get("SAFE_DIST", ""))


def switch_complaint() -> "str | None":
    """The result is the notice for a `SAFE_DIST` that is set to something other than a switch."""
    word = os.environ.get("SAFE_DIST", "")
    if word.strip() and switch() is None:
        return f"ignoring SAFE_DIST={word!r}, which is not a switch; set it to 1 or 0"
    return None


def say(text: str) -> None:
    try:
        sys.stderr.write(f"safe-dist: {text}\n")
    except (AttributeError, OSError, ValueError) as error:  # The script may have closed stderr.
        _log(f"cannot print {text!r}", error)


def say_on_first_rank(text: str) -> None:
    """Before there is a group, only the launcher's variables tell which rank this is."""
    if os.environ.get("LOCAL_RANK", os.environ.get("RANK", "0")) == "0":
        say(text)


def debug(text: str, error: "Exception | None" = None) -> None:
    """The line goes to the `safe_dist` logger at DEBUG, and to stderr under `SAFE_DIST_DEBUG=1`."""
    _log(text, error)
    if parse_switch(os.environ.get("SAFE_DIST_DEBUG")):
        say(f"debug: {text}" + (f": {error!r}" if error else ""))


def _log(text: str, error: "Exception | None") -> None:
    # A program that has not imported logging has no handler, and should not pay for the import.
    if logging := sys.modules.get("logging"):
        logging.getLogger("safe_dist").debug("safe-dist: debug: %s", text, exc_info=error)
