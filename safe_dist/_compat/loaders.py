"""These functions reach into a DataLoader's iterator."""

import math
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, Subset


def given(batches: Any) -> int:
    return int(getattr(batches, "_num_yielded", 0))


def expected(batches: Any, length: Callable[[Any], int | None]) -> int | None:
    """This is `len(loader)`, which for an iterable dataset would also turn a warning on."""
    if not isinstance(batches._dataset, IterableDataset):
        return length(batches._index_sampler)
    samples = batches._IterableDataset_len_called or length(batches._dataset)
    size = getattr(batches._index_sampler, "batch_size", 1)
    if samples is None:
        return None
    return int(samples // size if batches._drop_last else math.ceil(samples / size))


def fetches_singly(fetcher: Any) -> bool:
    """Such a fetcher only iterates over a batch's indices, and loads each sample as it goes."""
    dataset = fetcher.dataset
    kind = type(dataset.dataset if type(dataset) is Subset else dataset)
    batched = hasattr(kind, "__getitems__") or hasattr(kind, "__getattr__")
    return bool(fetcher.auto_collation) and not batched
