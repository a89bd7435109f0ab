"""Compares the ranks' models the way DDP pairs their tensors: by position."""

from typing import NamedTuple

from safe_dist._diagnose.phrases import frames_of, numbers
from safe_dist._model.calls import Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.ranks import name_ranks
from safe_dist._model.vote import first, minority, sides

_LINES_SHOWN = 6


class Tensor(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...] | None
    """None in a lazy module that has not run yet."""
    dtype: str
    requires_grad: bool


Model = tuple[Tensor, ...]

_ADVICE = {
    "missing": (
        "the ranks built different models: likely a setting, a checkpoint or the data differs",
        "build the model from the same configuration on every rank; safe_dist.check_same(config) "
        "shows where it differs",
    ),
    "shape": (
        "likely a size, such as the number of classes, is worked out from each rank's own data",
        "work the size out from the whole data set, or once with @safe_dist.on_rank_zero",
    ),
    "dtype": (
        "the model was cast on some ranks only",
        "cast it alike on every rank, before the wrap",
    ),
    "requires_grad": (
        "a layer is frozen on some ranks only, so their gradient syncs would not line up",
        "freeze the same parameters on every rank, before the wrap",
    ),
    "order": (
        "DDP pairs tensors by position and would swap these silently; likely they were registered "
        "while iterating over a set, or a folder",
        "register them in a fixed order, such as sorted(...)",
    ),
}


def _shape(tensor: Tensor) -> str:
    return "no shape yet" if tensor.shape is None else f"shape {numbers(tensor.shape)}"


def differences(model: Model, usual: Model) -> list[tuple[str, str]]:
    """Each difference's kind and description. Other names with equal metadata are none."""
    mine, theirs = ({tensor.name: tensor for tensor in m} for m in (model, usual))
    aligned = len(model) == len(usual) and all(
        a[1:] == b[1:] for a, b in zip(model, usual, strict=True)
    )
    found = []
    for name, tensor in () if aligned else mine.items():
        if (other := theirs.get(name)) is None or other.kind != tensor.kind:
            found.append(("missing", f"{name} is an extra {tensor.kind}"))
        elif tensor.shape != other.shape:
            found.append(("shape", f"{name} has {_shape(tensor)} instead of {_shape(other)}"))
        elif tensor.dtype != other.dtype:
            found.append(("dtype", f"{name} has dtype {tensor.dtype} instead of {other.dtype}"))
        elif tensor.requires_grad != other.requires_grad:
            text = f"requires_grad={tensor.requires_grad} instead of {other.requires_grad}"
            found.append(("requires_grad", f"{name} has {text}"))
    if not aligned:
        found += [("missing", f"{name} is missing") for name in theirs if name not in mine]
    return found or [
        ("order", f"{a.name} comes in another order, where the others have {b.name}")
        for a, b in zip(model, usual, strict=True)
        if a.name != b.name and (a.name in theirs or b.name in mine)
    ]


def model_mismatch(models: dict[int, Model], site: Site) -> Diagnosis | None:
    variants = sides(models.items(), id)
    usual = dict(variants[-1])
    parties, found = [], {}
    for side in variants[:-1]:
        if lines := differences(first(side), first(usual)):
            parties.append(side)
            found[min(side)] = lines
        else:
            usual.update(side)
    if not parties:
        return None

    def entry(side: dict[int, Model]) -> Entry:
        lines = [text for _, text in found[min(side)]]
        more = [f"and {len(lines) - _LINES_SHOWN} more"] if len(lines) > _LINES_SHOWN else []
        heading = f"{name_ranks(side)}, against {name_ranks(usual)}:"
        return Entry(heading, lines=(*lines[:_LINES_SHOWN], *more))

    kind, text = found[min(parties[0])][0]
    return Diagnosis(
        "model-mismatch",
        minority([*parties, usual]),
        f"the model on {name_ranks(parties[0])} differs from that on {name_ranks(usual)}: {text}",
        "",
        (*map(entry, parties[:3]), Entry("checked at:", frames_of(site))),
        *_ADVICE[kind],
    )
