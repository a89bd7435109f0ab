"""Rolling digests, which let ranks compare all their calls so far in a few bytes."""

import hashlib

MODULUS = (1 << 61) - 1
MULTIPLIER = 1_000_003
MARK_EVERY = 128
"""Digests at multiples of this position are kept longer, to locate an old difference."""


def fingerprint(value: object) -> int:
    """Return a 56-bit hash of a value's repr. Unlike `hash`, it is the same in every process."""
    digest = hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=7).digest()
    return int.from_bytes(digest, "big")


def roll(digest: int, call: int) -> int:
    """Return a group's digest after one more call, given that call's fingerprint."""
    return (digest * MULTIPLIER + call) % MODULUS


def balance(me: int, sends: tuple[int, ...], receives: tuple[int, ...]) -> int:
    """Return a rank's weighted sum of all-to-all elements sent, less those expected.

    The balances of a group sum to zero if every piece is expected as it was sent.
    """
    sent = sum(count * _weight(me, peer) for peer, count in enumerate(sends))
    return sent - sum(count * _weight(peer, me) for peer, count in enumerate(receives))


def _weight(source: int, target: int) -> int:
    """Return a pseudo-random weight for the piece that goes from `source` to `target`."""
    return pow(source * 65_537 + target + 2, 5, 1_000_000_007)
