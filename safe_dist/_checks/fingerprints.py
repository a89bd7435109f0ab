"""Fingerprint tensors bit by bit on their own device, without waiting for it.

A tensor is read once: its bits, as integers, are laid out in rows of a prime length, and the rows
are added up. Any one changed value changes that sum. So does a swap of two, unless their distance
is a multiple of the prime, and the next check takes another prime. Integer sums are exact, so the
result depends on neither the device nor the number of threads.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from safe_dist._model.digest import roll

_PRIMES = (233, 239, 241, 251, 257, 263, 269)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD_MULTIPLIER = 0x5851F42D4C957F2D
_WIDE_ROW_FACTOR = 256
"""A large tensor is first summed in rows this many times as long, which is quicker."""
_ROWS_PER_BATCH = 512
_MAX_COPIED_WORDS = 1 << 18
_PINNED_WORDS = 1 << 17


class Sums(NamedTuple):
    """Partial fingerprints, on a device. `owners` gives the index of each value's tensor."""

    owners: list[int]
    values: Any


def _is_dense(tensor: Any) -> bool:
    """Return whether the elements fill one block of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return bool(tensor.permute(order).is_contiguous())


def _summed_rows(words: Any, start: int, count: int, width: int) -> Iterator[Any]:
    """Yield rows of at most `width` words, to which each of the `count` words contributes."""
    for length in (width * _WIDE_ROW_FACTOR, width):
        if (rows := count // length) > (16 if length > width else 1):
            total = words.as_strided((rows, length), (length, 1), start).sum(0, dtype=words.dtype)
            yield from _summed_rows(total, 0, length, width)
            start += rows * length
            count -= rows * length
    for at in range(0, count, width):
        yield words.as_strided((min(width, count - at),), (1,), start + at)


def _rows(words: Any, width: int) -> Iterator[Any]:
    """Yield the summed rows of a tensor of any layout, copying only small parts of it."""
    if _is_dense(words):
        yield from _summed_rows(words, words.storage_offset(), words.numel(), width)
    elif words.numel() <= _MAX_COPIED_WORDS:
        # A row that is a view would keep the whole copy alive.
        yield from (row.clone() for row in _rows(words.contiguous(), width))
    else:
        for half in words.chunk(2, max(range(words.dim()), key=words.size)):
            yield from _rows(half, width)


def _words(tensor: Any) -> Any:
    """Return a view of the tensor's bits as integers."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.view(_INTEGERS[tensor.element_size()])


def _weighted_sums(rows: list[Any], width: int) -> Any:
    """Reduce each row to one number, which depends on each word's position."""
    sample = rows[0]
    padding = {size: sample.new_zeros(width - size) for size in {row.numel() for row in rows}}
    words = torch.cat([part for row in rows for part in (row, padding[row.numel()])])
    # The top bits of two 64-bit words would cancel out, whatever their weights.
    words = words.view(torch.int32) if words.dtype is torch.int64 else words
    words = words.view(len(rows), -1)
    weights = words.new_full(words.shape[1:], _ODD_MULTIPLIER, dtype=torch.int64).cumprod(0)
    return (words * weights).sum(1)


def take(tensors: Sequence[Any], salt: int) -> list[Sums]:
    """Start fingerprinting tensors. Results compare only for equal salt, layouts and dtypes."""
    width = _PRIMES[salt % len(_PRIMES)]
    kinds: dict[tuple[Any, Any], list[tuple[int, Any]]] = defaultdict(list)
    sums = []

    def finish(batch: list[tuple[int, Any]]) -> None:
        sums.append(
            Sums([owner for owner, _ in batch], _weighted_sums([row for _, row in batch], width))
        )
        batch.clear()

    for index, tensor in enumerate(tensors):
        words = _words(tensor)
        batch = kinds[words.device, words.dtype]
        for row in _rows(words, width):
            batch.append((index, row))
            if len(batch) == _ROWS_PER_BATCH:
                finish(batch)
    for batch in filter(None, kinds.values()):
        finish(batch)
    return sums


class Reading:
    """Sums that may still be in flight to the host. Any one thread may ask for the result."""

    def __init__(self, sums: list[Sums], in_flight: list[bool], count: int, entries: int) -> None:
        self._parts = list(zip(sums, in_flight, strict=True))
        self._count = count
        self._entries = entries

    def result(self) -> list[int] | None:
        """Return a digest for each equal share of the tensors, or None while a copy is pending."""
        result = [0] * self._entries
        for (owners, host), in_flight in self._parts:
            values = host.tolist()
            if in_flight and (values.pop() - sum(values)) % (1 << 64) != 1:
                return None
            for owner, value in zip(owners, values, strict=True):
                entry = owner * self._entries // self._count
                result[entry] = roll(result[entry], value)
        return result


class Readback:
    """Copies sums from GPUs into pinned memory, on the thread that takes them.

    A checksum shows when a copy has arrived. Querying an event, or freeing pinned memory, on the
    agent's thread could spoil the script's graph capture.
    """

    def __init__(self) -> None:
        self._pinned: Any = None
        self._used = 0

    def prepare(self) -> None:
        """Allocate the pinned memory. That may wait for the device, so it is done once, early."""
        if self._pinned is None:
            with torch.inference_mode(False):
                self._pinned = torch.zeros(
                    _PINNED_WORDS, dtype=torch.int64, device="cpu", pin_memory=True
                )

    def reuse(self) -> None:
        """Free the whole buffer. Every earlier reading must have given its result."""
        self._used = 0

    def start(self, sums: list[Sums], count: int, entries: int) -> Reading | None:
        """Start copying the sums of `count` tensors. Return None if the buffer is full."""
        in_flight = [part.values.is_cuda for part in sums]
        needed = sum(len(part.owners) + 1 for part in sums if part.values.is_cuda)
        if self._used + needed > _PINNED_WORDS:
            return None
        arriving = [self._copy(part) if part.values.is_cuda else part for part in sums]
        return Reading(arriving, in_flight, count, entries)

    def _copy(self, sums: Sums) -> Sums:
        self.prepare()
        checked = torch.cat([sums.values, sums.values.sum(0, keepdim=True) + 1])
        host = self._pinned[self._used : self._used + len(checked)]
        self._used += len(checked)
        return sums._replace(values=host.zero_().copy_(checked, non_blocking=True))
