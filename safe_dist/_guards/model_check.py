"""Compares the ranks' models before DDP pairs their tensors."""

import contextlib
import functools
import hashlib
import sys
import threading
import zlib
from typing import Any

import torch
from torch.distributed import DistNetworkError, DistStoreError
from torch.nn.parameter import is_lazy

from safe_dist._compat import c10d, ddp
from safe_dist._diagnose.models import Model, model_mismatch
from safe_dist._guards.store_collectives import StoreCollectives, fail, is_alone, is_outside
from safe_dist._model import codec
from safe_dist._model.calls import Site
from safe_dist._model.finding import Diagnosis
from safe_dist._runtime.session import Session
from safe_dist._trace import frames


@functools.lru_cache(maxsize=1024)
def _metadata(kind: str, shape: torch.Size | None, dtype: torch.dtype, trained: bool) -> str:
    return codec.dumps((kind, shape, str(dtype).removeprefix("torch."), trained))[1:-1]


def _describe(module: torch.nn.Module, ignored: set[str], buffers: bool) -> bytes:
    """A `Model` as JSON, put together as text: a tuple for each tensor sets off the collector."""
    kinds = [("parameter", module.named_parameters())]
    tensors: list[Any] = [*kinds, ("buffer", module.named_buffers())] if buffers else kinds
    described = []
    for kind, named in tensors:
        for name, tensor in named:
            if name not in ignored:
                shape = None if is_lazy(tensor) else tensor.shape
                trained = kind == "parameter" and tensor.requires_grad
                metadata = _metadata(kind, shape, tensor.dtype, trained)
                described.append(f"[{codec.dumps(name)},{metadata}]")
    return f"[{','.join(described)}]".encode()


def _compare(meeting: StoreCollectives, model: bytes, site: Site) -> Diagnosis | None:
    """Group rank 0 judges. Only when digests differ does one rank of each kind send its model."""
    digest, others = hashlib.sha256(model).hexdigest()[:32], len(meeting.members) - 1
    me = meeting.members[meeting.index]
    meeting.sign("digests", digest)
    if meeting.index:
        wanted = meeting.take("wanted").split()
        if b"%d" % me in wanted:
            meeting.send(digest, zlib.compress(model))
        return codec.decode_or_none(Diagnosis, meeting.take("verdict")) if wanted else None
    digests = meeting.signatures("digests", others + 1)
    senders = {theirs: rank for rank, theirs in digests.items() if theirs != digest}
    meeting.hand_out("wanted", " ".join(map(str, senders.values())).encode(), others)
    if not senders:
        return None
    texts = {theirs: zlib.decompress(meeting.receive(theirs)) for theirs in senders}
    models = {key: codec.decode(Model, text) for key, text in {**texts, digest: model}.items()}
    for theirs in senders:
        meeting.discard(theirs)
    verdict = model_mismatch({rank: models[theirs] for rank, theirs in digests.items()}, site)
    meeting.hand_out("verdict", codec.dumps(verdict).encode(), others)
    return verdict


def _here() -> Site:
    return frames.describe_site(frames.walk(sys._getframe()))


def check_model(model: torch.nn.Module, group: Any = None) -> None:
    """Raises `DistributedError` unless every rank of the group has a model that DDP can pair.

    Every rank of the group must call it. It runs by itself before each DDP wrap.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"safe-dist: check_model needs a torch.nn.Module, not {type(model).__name__}"
        )
    ignored, buffers = ddp.ignored_names(model), True
    if isinstance(model, ddp.DDP):
        group = model.process_group if group is None else group
        model, buffers = model.module, ddp.syncs_buffers(model)
    if is_outside(group) or is_alone(group):
        return
    meeting = StoreCollectives(group, "check_model", c10d.default_timeout(None).total_seconds())
    with meeting.traced("check_model"):
        verdict = _compare(meeting, _describe(model, ignored, buffers), _here())
    if verdict:
        fail(verdict)


def before_wrap(session: Session, wrapper: Any, buffers: bool) -> None:
    group = wrapper.process_group
    if not c10d.is_registered(group) or group.size() == 1:
        return
    meeting = StoreCollectives(
        group, "ddp", c10d.default_timeout(None).total_seconds(), optional=True
    )
    model, site = _describe(wrapper.module, ddp.ignored_names(wrapper), buffers), _here()

    def catch_up() -> None:
        session.settled.wait()
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if session.watching and (verdict := _compare(meeting, model, site)):
                session.report(verdict)

    verdict = None
    with meeting.traced("check_model"):
        if not session.settled.is_set():
            # A peer that has not announced itself may have no safe_dist, so nobody waits for it.
            threading.Thread(target=catch_up, name="safe_dist-model", daemon=True).start()
        elif session.watching:
            # If the store fails, DDP's own calls go ahead and show what is wrong.
            with contextlib.suppress(OSError, ValueError, DistStoreError, DistNetworkError):
                verdict = _compare(meeting, model, site)
    if verdict:
        fail(verdict)
