"""Write and read the weights of a plain loop's rescue.

They are a `torch.save` file of state dicts. DTensors go beside it, with
`torch.distributed.checkpoint`, and each shard's holder writes a checkpoint of that shard alone.
"""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from safe_dist._rank.rescue import codec, folder
from safe_dist._rank.rescue.objects import Objects, map_leaves
from safe_dist._rank.rescue.window import RefusedError
from safe_dist._rank.torch_api import sharded_checkpoints, tensors

if TYPE_CHECKING:
    from safe_dist._rank.rescue.rescuer import Point

_STAND_IN = "safe_dist"
"""Begins a set of one tuple that takes a leaf's place. No state dict is searched inside a set."""


def _stand_in(*fields: Any) -> set[Any]:
    return {(_STAND_IN, *fields)}


def _fields(leaf: Any) -> tuple[Any, ...]:
    """Return what `_stand_in` was given, or nothing for any other leaf."""
    return next(iter(leaf))[1:] if isinstance(leaf, set) else ()


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.device_mesh, tensor.placements, tensor.shape


def write(objects: Objects, stem: Path, point: "Point") -> Path:
    """Write the files of one save, and list them in its manifest."""
    forms = {_form(tensor): index for index, tensor in enumerate(objects.distributed)}
    shards: dict[str, Any] = {}

    def storable(leaf: Any) -> Any:
        if tensors.is_distributed(leaf):
            if _form(leaf) not in forms:
                raise RefusedError("some state is sharded unlike any of the model's weights")
            shards[key := str(len(shards))] = leaf.detach()
            return _stand_in("shard", key, forms[_form(leaf)], leaf.dtype)
        if isinstance(leaf, torch.Tensor):
            return leaf.detach()
        basic = leaf is None or type(leaf) in (bool, int, float, str)
        return leaf if basic else _stand_in("encoded", codec.dumps(leaf).hex())

    states = objects.large_state()
    for name, buffers in point.buffers.items():
        states[name].update(buffers)
    states = map_leaves(storable, states)
    path, draft, beside = (Path(f"{stem}{end}") for end in (".pt", ".draft", ".shards"))
    try:
        if shards:
            sharded_checkpoints.save(shards, beside)
        torch.save(states, draft)
        folder.sync(draft)
        point.confirm()
    except BaseException:
        draft.unlink(missing_ok=True)
        shutil.rmtree(beside, ignore_errors=True)
        raise
    draft.replace(path)
    for file in (path, *beside.glob("*")):
        point.manifest.files[file.relative_to(stem.parent).as_posix()] = folder.checksum(file)
    return path


def load(objects: Objects, path: Path) -> None:
    """Load all the objects that a file holds."""
    torch.serialization.add_safe_globals([set])  # Every release after 2.4 allows it already.
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    for name, state in saved.items():
        objects.all[name].load_state_dict(_restored(objects, name, state, path))


def _restored(objects: Objects, name: str, state: Any, path: Path) -> Any:
    shards: dict[str, Any] = {}
    # Modules and optimizers move what they load. Other objects may keep it as it comes.
    where = "cpu" if name in objects.optimizers else objects.device_of(name)

    def live(leaf: Any) -> Any:
        match _fields(leaf):
            case "shard", key, index, dtype:
                shards[key] = torch.empty_like(objects.distributed[index].detach(), dtype=dtype)
                return shards[key]
            case "encoded", text:
                return codec.loads(bytes.fromhex(text))
        # A tensor that is kept must not be a view of the file, which will be removed.
        kept = isinstance(leaf, torch.Tensor) and name not in objects.modules
        return leaf.to(where, copy=True) if kept else leaf

    state = map_leaves(live, state)
    if shards:
        sharded_checkpoints.load(shards, path.with_suffix(".shards"), codec.loads)
    return state
