"""Capture and restore the global random number generators: torch's, Python's and NumPy's."""

import importlib
import random
import sys
from typing import Any

import torch

from safe_dist._rank.rescue import codec


def capture() -> bytes:
    """Return the generators' states. Equal states give equal bytes."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    numpy = sys.modules.get("numpy.random")
    numpy_state = numpy and numpy.get_state(legacy=False)
    return codec.dumps((codec.tensor_bytes(states), random.getstate(), numpy_state))


def states(captured: bytes) -> dict[str, Any]:
    """Return each generator's state, in the form that its own setter takes, or None."""
    (cpu, *gpu), python, numpy = codec.loads(captured)
    cuda = codec.tensor_of(gpu[0]) if gpu else None
    return {"torch": codec.tensor_of(cpu), "cuda": cuda, "random": python, "numpy": numpy}


def restore(captured: bytes) -> None:
    """Put the generators back. Empty bytes stand for states that were lost, and change nothing."""
    if not captured:
        return
    saved = states(captured)
    torch.set_rng_state(saved["torch"])
    random.setstate(saved["random"])
    if saved["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(saved["cuda"])
    if saved["numpy"]:
        importlib.import_module("numpy.random").set_state(saved["numpy"])
