"""This module fingerprints tensors bit by bit on their own device, and waits for nothing.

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
_ODD = 0x5851F42D4C957F2D
_WIDE = 256
"""A large tensor is first added up in rows that are so many times as long, which is quicker."""
_ROWS_AT_ONCE = 512
_COPIED_AT_ONCE = 1 << 18
_PINNED = 1 << 17


class Sums(NamedTuple):
    """Each value, still on its device, belongs to the tensor whose index `owners` gives."""

    owners: list[int]
    values: Any


def _is_dense(tensor: Any) -> bool:
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return bool(tensor.permute(order).is_contiguous())


def _added(words: Any, start: int, count: int, width: int) -> Iterator[Any]:
    """This yields rows of at most `width` words, in which each of the `count` words counts."""
    for length in (width * _WIDE, width):
        if (rows := count // length) > (16 if length > width else 1):
            total = words.as_strided((rows, length), (length, 1), start).sum(0, dtype=words.dtype)
            yield from _added(total, 0, length, width)
            start += rows * length
            count -= rows * length
    for at in range(0, count, width):
        yield words.as_strided((min(width, count - at),), (1,), start + at)


def _rows(words: Any, width: int) -> Iterator[Any]:
    if _is_dense(words):
        yield from _added(words, words.storage_offset(), words.numel(), width)
    elif words.numel() <= _COPIED_AT_ONCE:
        # A row that is a view would keep the whole copy alive.
        yield from (row.clone() for row in _rows(words.contiguous(), width))
    else:
        for half in words.chunk(2, max(range(words.dim()), key=words.size)):
            yield from _rows(half, width)


def _words(tensor: Any) -> Any:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    return tensor.view(_INTEGERS[tensor.element_size()])


def _weighed(rows: list[Any], width: int) -> Any:
    """Each row becomes one number, in which a word's place counts."""
    sample = rows[0]
    padding = {size: sample.new_zeros(width - size) for size in {row.numel() for row in rows}}
    words = torch.cat([part for row in rows for part in (row, padding[row.numel()])])
    # The top bits of two 64-bit words would cancel out, whatever their weights.
    words = words.view(torch.int32) if words.dtype is torch.int64 else words
    words = words.view(len(rows), -1)
    weights = words.new_full(words.shape[1:], _ODD, dtype=torch.int64).cumprod(0)
    return (words * weights).sum(1)


def take(tensors: Sequence[Any], salt: int) -> list[Sums]:
    """Only results with the same salt, shapes, strides and dtypes can be compared."""
    width = _PRIMES[salt % len(_PRIMES)]
    kinds: dict[tuple[Any, Any], list[tuple[int, Any]]] = defaultdict(list)
    sums = []

    def finish(batch: list[tuple[int, Any]]) -> None:
        sums.append(Sums([owner for owner, _ in batch], _weighed([row for _, row in batch], width)))
        batch.clear()

    for index, tensor in enumerate(tensors):
        words = _words(tensor)
        batch = kinds[words.device, words.dtype]
        for row in _rows(words, width):
            batch.append((index, row))
            if len(batch) == _ROWS_AT_ONCE:
                finish(batch)
    for batch in filter(None, kinds.values()):
        finish(batch)
    return sums


class Reading:
    """These sums are on their way to the host. Any one thread may ask for them."""

    def __init__(self, sums: list[Sums], in_flight: list[bool], count: int, entries: int) -> None:
        self._parts = list(zip(sums, in_flight, strict=True))
        self._count = count
        self._entries = entries

    def result(self) -> list[int] | None:
        """Each entry stands for an equal share of the tensors. None means not yet."""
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
    """This copies sums from GPUs into pinned memory. The thread that takes them uses it.

    A checksum shows when a copy has arrived. Asking an event, or freeing pinned memory, on the
    watchdog's thread could spoil the script's graph capture.
    """

    def __init__(self) -> None:
        self._pinned: Any = None
        self._used = 0

    def prepare(self) -> None:
        """Pinning memory may wait for the device, so it is done once, and early."""
        if self._pinned is None:
            with torch.inference_mode(False):
                self._pinned = torch.zeros(
                    _PINNED, dtype=torch.int64, device="cpu", pin_memory=True
                )

    def reuse(self) -> None:
        """Every earlier reading has given its result."""
        self._used = 0

    def start(self, sums: list[Sums], count: int, entries: int) -> Reading | None:
        """There is no reading while too many others are still on their way."""
        in_flight = [part.values.is_cuda for part in sums]
        needed = sum(len(part.owners) + 1 for part in sums if part.values.is_cuda)
        if self._used + needed > _PINNED:
            return None
        arriving = [self._copy(part) if part.values.is_cuda else part for part in sums]
        return Reading(arriving, in_flight, count, entries)

    def _copy(self, sums: Sums) -> Sums:
        self.prepare()
        checked = torch.cat([sums.values, sums.values.sum(0, keepdim=True) + 1])
        host = self._pinned[self._used : self._used + len(checked)]
        self._used += len(checked)
        return sums._replace(values=host.zero_().copy_(checked, non_blocking=True))
