"""Capture and restore the global random number generators: torch's, Python's and NumPy's."""

import ctypes
import importlib
import random
import struct
import sys
from typing import Any

import torch

from safe_dist._rank.rescue import codec

_SIZES = struct.Struct("<4I")
_MT19937_BYTES = 625 * 4


class _Encodings:
    """Keeps Python's and NumPy's states encoded, since most steps draw from neither."""

    def __init__(self) -> None:
        self._python: tuple[object, bytes] = None, b""
        self._numpy: tuple[object, bytes] = None, b""

    def python(self) -> bytes:
        if (state := random.getstate()) != self._python[0]:
            self._python = state, codec.dumps(state)
        return self._python[1]

    def numpy(self) -> bytes:
        if (module := sys.modules.get("numpy.random")) is None:
            return b""
        words = None
        # `get_state` takes as long as all the rest of a record. NumPy publishes this address.
        bits = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
        if isinstance(bits, module.MT19937):
            words = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        if words is None or words != self._numpy[0]:
            state = module.get_state(legacy=False)
            # A spare normal deviate is used up without any change to the words.
            self._numpy = None if state["has_gauss"] else words, codec.dumps(state)
        return self._numpy[1]


_encodings = _Encodings()


def capture() -> bytes:
    """Return the generators' states. Equal states give equal bytes."""
    cpu = codec.bytes_of(torch.get_rng_state())
    gpu = codec.bytes_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else b""
    parts = cpu, gpu, _encodings.python(), _encodings.numpy()
    return b"".join((_SIZES.pack(*map(len, parts)), *parts))


def states(captured: bytes) -> dict[str, Any]:
    """Return each generator's state, in the form that its own setter takes, or None."""
    cpu, gpu, python, numpy = codec.split(captured[_SIZES.size :], _SIZES.unpack_from(captured))
    return {
        "torch": codec.tensor_of(cpu),
        "cuda": codec.tensor_of(gpu) if gpu else None,
        "random": codec.loads(python),
        "numpy": codec.loads(numpy) if numpy else None,
    }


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
