"""Rolling digests let ranks compare all their calls so far in a few bytes."""

import hashlib

MODULUS = (1 << 61) - 1
MULTIPLIER = 1_000_003
MARK_EVERY = 128
"""Digests at multiples of this position are kept for long, to find an old difference."""


def fingerprint(value: object) -> int:
    """Unlike `hash`, this gives the same number in every process."""
    digest = hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=7).digest()
    return int.from_bytes(digest, "big")


def roll(digest: int, call: int) -> int:
    return (digest * MULTIPLIER + call) % MODULUS


def balance(me: int, sends: tuple[int, ...], receives: tuple[int, ...]) -> int:
    """The balances of a group sum to zero if every all-to-all piece is expected as sent."""
    sent = sum(count * _weight(me, peer) for peer, count in enumerate(sends))
    return sent - sum(count * _weight(peer, me) for peer, count in enumerate(receives))


def _weight(source: int, target: int) -> int:
    return pow(source * 65_537 + target + 2, 5, 1_000_000_007)
