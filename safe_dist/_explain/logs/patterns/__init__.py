"""Patterns for one-line messages, as torch 1.8 to 2.14 and its launchers word them.

Patterns are searched for, never anchored, so a prefix or a progress bar in front does no harm.
Every repetition is bounded or confined to a token, so no line takes long.
"""

from .c10d import CALLS, GLOO, MISMATCHES, STORE
from .launchers import LAUNCHERS
from .machines import GPU_MEMORY, HARDWARE, HOST_MEMORY
from .nccl import NCCL
from .pattern import Pattern

__all__ = ["DETAIL_KINDS", "PATTERNS", "Pattern"]

PATTERNS = (*NCCL, *GLOO, *STORE, *MISMATCHES, *LAUNCHERS, *CALLS)
PATTERNS += (*HOST_MEMORY, *GPU_MEMORY, *HARDWARE)

DETAIL_KINDS = frozenset({"gpu-memory", "hardware", "gloo-loopback", "native-exception"})
"""The kinds of event that add detail to an exception on their line. Others replace it."""
