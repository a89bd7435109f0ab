"""Read the sampler and dataset behind a DataLoader's iterator."""

import inspect
from typing import Any


def pass_of(batches: Any) -> int:
    """Return a number that changes with each pass, even if persistent workers reuse `batches`."""
    return id(batches._sampler_iter)


def dataset_of(batches: Any) -> Any:
    return batches._dataset


def sampler_of(batches: Any) -> Any:
    sampler = batches._index_sampler
    return inspect.getattr_static(sampler, "sampler", sampler)
