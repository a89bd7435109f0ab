"""Compare the ranks' models before DDP pairs their tensors."""

import functools
import hashlib
import threading
import zlib
from collections import Counter
from typing import Any

import torch
from torch.distributed import DistNetworkError, DistStoreError
from torch.nn.parameter import is_lazy

from safe_dist import _log
from safe_dist._faults import tolerate
from safe_dist._model import codec
from safe_dist._model.calls import Site
from safe_dist._model.finding import Diagnosis
from safe_dist._model.ranks import name_ranks
from safe_dist._rank.guards.context import GuardContext, fail
from safe_dist._rank.guards.store_collectives import StoreCollectives, is_alone, is_outside
from safe_dist._rank.torch_api import c10d, ddp
from safe_dist._stacks import frames

_MAX_MODELS_COMPARED = 64
"""Every rank may have a different model, and group rank 0 has to read all that are compared."""


@functools.lru_cache(maxsize=1024)
def _metadata(kind: str, shape: torch.Size | None, dtype: torch.dtype, trained: bool) -> str:
    return codec.dumps((kind, shape, str(dtype).removeprefix("torch."), trained))[1:-1]


def _describe(module: torch.nn.Module, ignored: set[str], buffers: bool) -> bytes:
    """Return a model's tensors as an encoded `Model`.

    The text is built directly, since a tuple for each tensor would set off the garbage collector.
    """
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


def _compare(ranks: StoreCollectives, model: bytes, site: Site) -> Diagnosis | None:
    """Return the diagnosis on every rank if the ranks' models differ, and else None.

    Group rank 0 gathers digests. Only if they differ does one rank with each digest send its model.
    """
    digest = hashlib.sha256(model).hexdigest()[:32]
    digests = ranks.gather("digests", digest)
    if ranks.index:
        wanted = ranks.broadcast("wanted", None).split()
        if b"%d" % ranks.members[ranks.index] in wanted:
            ranks.send(digest, zlib.compress(model))
        return codec.decode_or_none(Diagnosis, ranks.broadcast("verdict", None)) if wanted else None
    commonest = dict(Counter(digests.values()).most_common(_MAX_MODELS_COMPARED)).keys() - {digest}
    senders = {theirs: rank for rank, theirs in digests.items() if theirs in commonest}
    ranks.broadcast("wanted", " ".join(map(str, senders.values())).encode())
    if not senders:
        return None
    from safe_dist._diagnose.rules.models import Model, model_mismatch

    texts = {theirs: zlib.decompress(ranks.receive(theirs)) for theirs in senders}
    models = {key: codec.decode(Model, text) for key, text in {**texts, digest: model}.items()}
    for theirs in senders:
        ranks.discard(theirs)
    compared = {rank: models[theirs] for rank, theirs in digests.items() if theirs in models}
    if rest := digests.keys() - compared.keys():
        _log.say(
            f"the model check leaves out {name_ranks(rest)}: of {len(set(digests.values()))} "
            f"different models it compares the {_MAX_MODELS_COMPARED} commonest"
        )
    verdict = model_mismatch(compared, site)
    verdict = verdict and verdict.abridged()
    ranks.broadcast("verdict", codec.dumps(verdict).encode())
    return verdict


def check_model(model: torch.nn.Module, group: Any = None) -> None:
    """Raise `DistributedError` unless every rank of the group has a model that DDP can pair.

    Every rank of the group must call this. It also runs by itself before each DDP wrap.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"safe-dist: check_model needs a torch.nn.Module, not {type(model).__name__}"
        )
    ignored = ddp.ignored_names(model)
    buffers = True
    if isinstance(model, ddp.DDP):
        group = model.process_group if group is None else group
        buffers = ddp.syncs_buffers(model)
        model = model.module
    if is_outside(group) or is_alone(group):
        return
    ranks = StoreCollectives(group, "check_model", c10d.default_timeout(None).total_seconds())
    with ranks.traced("check_model"):
        verdict = _compare(ranks, _describe(model, ignored, buffers), frames.here())
    if verdict:
        fail(verdict)


def before_wrap(context: GuardContext, wrapper: Any, buffers: bool) -> None:
    """Compare the models of a DDP wrapper that is being built, if every rank has safe_dist."""
    group = wrapper.process_group
    if not context.recorder.traces.adopt(group) or group.size() == 1:
        return
    limit = c10d.default_timeout(None).total_seconds()
    ranks = StoreCollectives(group, "ddp", limit, optional=True)
    model = _describe(wrapper.module, ddp.ignored_names(wrapper), buffers)
    site = frames.here()

    def compare_after_handshake() -> None:
        context.settled.wait()
        with tolerate("the late model check", OSError, RuntimeError, ValueError):
            if context.watched and (verdict := _compare(ranks, model, site)):
                context.stopper.report(verdict)

    verdict = None
    with ranks.traced("check_model"):
        if not context.settled.is_set():
            # A peer that has not announced itself may have no safe_dist, so nobody waits for it.
            threading.Thread(
                target=compare_after_handshake, name="safe_dist-model", daemon=True
            ).start()
        elif context.watched:
            # If the store fails, DDP's own calls go ahead and show what is wrong.
            with tolerate("the model check", OSError, ValueError, DistStoreError, DistNetworkError):
                verdict = _compare(ranks, model, site)
    if verdict:
        fail(verdict)
