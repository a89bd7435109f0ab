"""Use `torch.distributed.checkpoint` in one process, for the shards that this process holds.

The public functions warn that torch.distributed is off, and torch 2.4's always make collectives.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PACKAGE = "torch.distributed.checkpoint"
_METADATA = {
    f"{_PACKAGE}.metadata": {
        *("ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta"),
        *("TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
    f"{_PACKAGE}.filesystem": {"_StorageInfo"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
}
"""`BytesStorageMetadata` is left out, since torch unpickles such an entry with no restriction."""


def _is_metadata(module: str, name: str) -> bool:
    torch = importlib.import_module("torch")
    is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
    return is_dtype or name in _METADATA.get(module, ())


def _call(function: Callable[..., Any], shards: dict[str, Any], storage: Any) -> None:
    try:
        function(shards, storage, no_dist=True)
    except importlib.import_module(_PACKAGE).CheckpointException as error:  # No `Exception`.
        raise next(iter(error.failures.values()))[0] from None


def save(shards: dict[str, Any], folder: Path) -> None:
    dcp = importlib.import_module(_PACKAGE)
    _call(dcp.state_dict_saver._save_state_dict, shards, dcp.FileSystemWriter(folder))


def load(shards: dict[str, Any], folder: Path, unpickle: Callable[..., Any]) -> None:
    """Fill the tensors. `unpickle(data, admits)` reads the metadata, in place of `pickle.load`."""
    dcp = importlib.import_module(_PACKAGE)
    metadata = unpickle((folder / ".metadata").read_bytes(), _is_metadata)
    reader = dcp.FileSystemReader(folder)
    reader.read_metadata = lambda *_, **__: metadata
    _call(dcp.state_dict_loader._load_state_dict, shards, reader)
