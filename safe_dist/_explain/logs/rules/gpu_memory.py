"""Work out what filled a GPU, from the figures in the caching allocator's message."""

import re
from typing import NamedTuple

from ..evidence import Event
from ..phrases import format_bytes
from ..reading import Reading
from .case import Case

_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(\d{1,20}(?:\.\d{1,4})?) (bytes|[KMG]iB)"
# A CUDA context and NCCL's buffers are outside the allocator, and take up to about this much.
_MAX_OVERHEAD_BYTES = 3 * 2**30
_SHARED_GPU_ADVICE = (
    "see in nvidia-smi who holds it: another job, a leftover process, or ranks that all use one "
    "GPU (call torch.cuda.set_device first, and load checkpoints with map_location)"
)


class Figures(NamedTuple):
    """The sizes in an out-of-memory message, in bytes."""

    asked: float
    total: float
    free: float
    allocated: float
    reserved: float
    process: float | None  # Includes what is outside the allocator.
    allowed: float | None


def _find_size(text: str, *wordings: str) -> float | None:
    """Return the bytes at `#` in the first of the wordings that matches, or None."""
    for wording in wordings:
        if match := re.search(wording.replace("#", _SIZE), text):
            return float(match[1]) * _BYTES_PER_UNIT[match[2]]
    return None


def _own_entry(text: str, reserved: float) -> float | None:
    """Return the memory of the listed process that is likely this one, or None.

    In a container torch does not know its own process, and lists it among the others.
    """
    entries = re.findall(rf"Process \d+ has {_SIZE}", text)
    sizes = [float(number) * _BYTES_PER_UNIT[unit] for number, unit in entries]
    return min(
        (size for size in sizes if reserved <= size <= 2 * reserved + _MAX_OVERHEAD_BYTES),
        default=None,
    )


def _parse_figures(text: str) -> Figures | None:
    """Parse an out-of-memory message. Each figure's first wording is that of torch 2.1 on."""
    asked = _find_size(text, "^#")
    total = _find_size(text, "total capaci?ty of #", "# total capacity")
    free = _find_size(text, "# is free", "# free")
    allocated = _find_size(text, "# is allocated by PyTorch", "# already allocated")
    if asked is None or not total or free is None or allocated is None:
        return None
    unused = _find_size(text, "# is reserved by PyTorch but", "# cached") or 0
    reserved = _find_size(text, "# reserved in total") or allocated + unused
    return Figures(
        asked=asked,
        total=total,
        free=free,
        allocated=allocated,
        reserved=reserved,
        process=_find_size(text, "this process has #") or _own_entry(text, reserved),
        allowed=_find_size(text, "# allowed"),
    )


def add_memory_figures(reading: Reading, case: Case, crash: Event) -> None:
    """Refine a reading's summary and advice with the crash's memory figures, if it has any."""
    messages = [event for event in case.evidence.of("gpu-memory") if event.rank == crash.rank]
    nearest = min(messages, key=lambda event: abs(event.line - crash.line), default=None)
    gpu = _parse_figures(nearest["figures"]) if nearest else None
    if gpu is None:
        return
    # Some drivers report a huge number for a process that they cannot measure.
    measured = gpu.process if gpu.process and gpu.process <= gpu.total else None
    own = measured or gpu.reserved
    others = gpu.total - gpu.free - own
    share = f"this process held {format_bytes(own)} of {format_bytes(gpu.total)}"
    reading.proven.append(
        f"it asked for {format_bytes(gpu.asked)} with {format_bytes(gpu.free)} free; {share}"
    )
    if gpu.asked > gpu.total:
        reading.summary += (
            f": it asked for {format_bytes(gpu.asked)} at once, of {format_bytes(gpu.total)}"
        )
        reading.next_steps = ["check the shapes at that line: no setting makes this tensor fit"]
        reading.retry = False
    elif gpu.allowed and gpu.asked <= gpu.free and gpu.reserved + gpu.asked > gpu.allowed:
        reading.summary += (
            f": it is allowed only {format_bytes(gpu.allowed)} of {format_bytes(gpu.total)}"
        )
        reading.next_steps = ["raise the limit given to set_per_process_memory_fraction"]
        reading.retry = False
    elif others > own and others > min(_MAX_OVERHEAD_BYTES, gpu.total / 2):
        reading.summary += f": {share}, so other processes {'' if measured else 'likely '}fill it"
        reading.misleading.append("a smaller batch or an allocator setting is unlikely to help")
        reading.next_steps = [_SHARED_GPU_ADVICE]
        if not measured:
            reading.unknown.append("whether another library in this process holds that memory")
    elif others > max(gpu.asked, _MAX_OVERHEAD_BYTES):
        holder = "other processes" if measured else "other processes or libraries"
        reading.summary += f": {share}, and {holder} {format_bytes(others)}"
        reading.next_steps.insert(0, _SHARED_GPU_ADVICE)
    elif own - gpu.reserved > max(gpu.reserved, _MAX_OVERHEAD_BYTES):
        reading.summary += f": {share}, most of it outside PyTorch's allocator"
        reading.next_steps = ["find what else allocates here: another framework, or many groups"]
    elif gpu.reserved - gpu.allocated > max(gpu.asked, gpu.total / 10):
        unused = format_bytes(gpu.reserved - gpu.allocated)
        reading.summary += f", likely by fragmentation: {unused} was reserved and unused"
        reading.next_steps.insert(0, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    elif gpu.asked > gpu.free or gpu.free < gpu.total / 10:
        reading.summary += f": {share}"
        reading.next_steps = ["lower the batch size or the longest input, or shard the model"]
        reading.retry = False
