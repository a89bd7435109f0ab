"""This module tells who filled a GPU, from the figures in the caching allocator's message."""

import re
from typing import NamedTuple

from ..evidence import Event
from ..phrases import amount
from ..reading import Reading
from .case import Case

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(\d{1,20}(?:\.\d{1,4})?) (bytes|[KMG]iB)"
# A CUDA context and NCCL's buffers are outside the allocator, and take up to about this much.
_OVERHEAD = 3 * 2**30
_SHARERS = (
    "see in nvidia-smi who holds it: another job, a leftover process, or ranks that all use one "
    "GPU (call torch.cuda.set_device first, and load checkpoints with map_location)"
)


class Figures(NamedTuple):
    asked: float
    total: float
    free: float
    allocated: float
    reserved: float
    process: float | None  # This includes what is outside the allocator.
    allowed: float | None


def _size(text: str, *wordings: str) -> float | None:
    for wording in wordings:
        if match := re.search(wording.replace("#", _SIZE), text):
            return float(match[1]) * _UNITS[match[2]]
    return None


def _own_entry(text: str, reserved: float) -> float | None:
    """In a container torch does not know its own process, and lists it among the others."""
    entries = re.findall(rf"Process \d+ has {_SIZE}", text)
    sizes = [float(number) * _UNITS[unit] for number, unit in entries]
    return min(
        (size for size in sizes if reserved <= size <= 2 * reserved + _OVERHEAD), default=None
    )


def _figures(text: str) -> Figures | None:
    """The first wording of each figure is that of torch 2.1 and later."""
    asked = _size(text, "^#")
    total = _size(text, "total capaci?ty of #", "# total capacity")
    free = _size(text, "# is free", "# free")
    allocated = _size(text, "# is allocated by PyTorch", "# already allocated")
    if asked is None or not total or free is None or allocated is None:
        return None
    unused = _size(text, "# is reserved by PyTorch but", "# cached") or 0
    reserved = _size(text, "# reserved in total") or allocated + unused
    return Figures(
        asked=asked,
        total=total,
        free=free,
        allocated=allocated,
        reserved=reserved,
        process=_size(text, "this process has #") or _own_entry(text, reserved),
        allowed=_size(text, "# allowed"),
    )


def add_memory_figures(reading: Reading, case: Case, crash: Event) -> None:
    """The figures, where the crash has them, refine the headline and replace the advice."""
    messages = [event for event in case.evidence.of("gpu-memory") if event.rank == crash.rank]
    nearest = min(messages, key=lambda event: abs(event.line - crash.line), default=None)
    gpu = _figures(nearest["figures"]) if nearest else None
    if gpu is None:
        return
    # Some drivers report a huge number for a process that they cannot measure.
    measured = gpu.process if gpu.process and gpu.process <= gpu.total else None
    own = measured or gpu.reserved
    others = gpu.total - gpu.free - own
    share = f"this process held {amount(own)} of {amount(gpu.total)}"
    reading.proven.append(f"it asked for {amount(gpu.asked)} with {amount(gpu.free)} free; {share}")
    if gpu.asked > gpu.total:
        reading.summary += f": it asked for {amount(gpu.asked)} at once, of {amount(gpu.total)}"
        reading.next_steps = ["check the shapes at that line: no setting makes this tensor fit"]
        reading.retry = False
    elif gpu.allowed and gpu.asked <= gpu.free and gpu.reserved + gpu.asked > gpu.allowed:
        reading.summary += f": it is allowed only {amount(gpu.allowed)} of {amount(gpu.total)}"
        reading.next_steps = ["raise the limit given to set_per_process_memory_fraction"]
        reading.retry = False
    elif others > own and others > min(_OVERHEAD, gpu.total / 2):
        reading.summary += f": {share}, so other processes {'' if measured else 'likely '}fill it"
        reading.misleading.append("a smaller batch or an allocator setting is unlikely to help")
        reading.next_steps = [_SHARERS]
        if not measured:
            reading.unknown.append("whether another library in this process holds that memory")
    elif others > max(gpu.asked, _OVERHEAD):
        holder = "other processes" if measured else "other processes or libraries"
        reading.summary += f": {share}, and {holder} {amount(others)}"
        reading.next_steps.insert(0, _SHARERS)
    elif own - gpu.reserved > max(gpu.reserved, _OVERHEAD):
        reading.summary += f": {share}, most of it outside PyTorch's allocator"
        reading.next_steps = ["find what else allocates here: another framework, or many groups"]
    elif gpu.reserved - gpu.allocated > max(gpu.asked, gpu.total / 10):
        unused = amount(gpu.reserved - gpu.allocated)
        reading.summary += f", likely by fragmentation: {unused} was reserved and unused"
        reading.next_steps.insert(0, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    elif gpu.asked > gpu.free or gpu.free < gpu.total / 10:
        reading.summary += f": {share}"
        reading.next_steps = ["lower the batch size or the longest input, or shard the model"]
        reading.retry = False
