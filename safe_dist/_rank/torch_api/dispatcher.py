"""Register Python kernels on the `c10d::` operators, which every collective passes through."""

import inspect
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from safe_dist._faults import swallow

_C: Any = torch._C
FUNCTIONAL = "_c10d_functional"
META = _C.DispatchKey.Meta
number_of_keys: Callable[[Any], Hashable] = getattr(_C.DispatchKeySet, "raw_repr", repr)
graph_task: Callable[[], int] = _C._current_graph_task_id
without_torch_function = _C.DisableTorchFunction
future_of: Any = dist.Work.get_future
wait_for: Any = dist.Work.wait
"""torch's own `Work.wait`, saved like `future_of` before it is patched."""


class Operator(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    results: int
    redispatch: Callable[..., Any]

    def index(self, argument: str) -> int:  # type: ignore[override]
        """Return an argument's position. A missing one lies past the end, like a default."""
        return self.arguments.index(argument) if argument in self.arguments else 99


def keys_below() -> Any:
    """Return the dispatch keys that come after the tap's."""
    return _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)


def find(name: str, namespace: str = "c10d") -> Operator | None:
    """Return an operator's default overload, or None if this torch lacks the operator."""
    if (packet := getattr(getattr(torch.ops, namespace), name, None)) is None:
        return None
    overload = packet.default
    schema = overload._schema
    handle = getattr(overload, "_handle", None)
    redispatch = getattr(handle, "redispatch_boxed", None) or overload.redispatch
    arguments = tuple(argument.name for argument in schema.arguments)
    return Operator(name, arguments, len(schema.returns), redispatch)


def group_operators() -> dict[str, Callable[..., Any]]:
    """Return how to redispatch each `c10d::` operator that takes a group.

    An overload's key is `name.overload`.
    """
    found = {}
    for full_name in _C._dispatch_get_all_op_names():
        if full_name.startswith("c10d::"):
            name = full_name.removeprefix("c10d::")
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.c10d, packet), overload or "default")
            if "c10d.ProcessGroup" in str(operator._schema):
                found[name] = operator.redispatch
    return found


def is_functional(caller: FrameType | None) -> bool:
    """Return whether a `c10d::` operator was reached through a functional collective."""
    if caller is None or caller.f_code.co_filename != torch._ops.__file__:
        return False
    # A dispatch mode, such as the flop counter, calls the `c10d::` operator itself from there.
    return not str(caller.f_locals.get("self")).startswith("c10d.")


def will_wait(caller: FrameType | None) -> bool:
    """Return whether the caller's `async_op` is false. Older operators are not told."""
    if caller is None or caller.f_code.co_filename != dist.distributed_c10d.__file__:
        return False
    return not caller.f_locals.get("async_op", True)


def storage_id(output: Any) -> int:
    """Return the key by which torch finds the calls that a functional output waits for, or 0."""
    with without_torch_function():
        tensor = output[0] if isinstance(output, list) and output else output
        try:
            return int(tensor.untyped_storage()._cdata)
        except (AttributeError, RuntimeError) as error:  # A sparse tensor or a list has none.
            swallow("finding a tensor's storage", error)
            return 0


def register(kernels: dict[str, Callable[..., Any]], namespace: str = "c10d") -> Callable[[], None]:
    """Register the kernels, and return the function that removes them.

    They go on BackendSelect, which unlike an autograd key is never skipped.
    """
    library: Any = torch.library.Library(namespace, "IMPL")
    try:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    except Exception:
        library._destroy()
        raise
    undo: Callable[[], None] = library._destroy
    return undo


def define_twin(library: Any, namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """Define an operator with the same schema in `library`, by which C++ can call `kernel`."""
    schema = getattr(getattr(torch.ops, namespace), name).default._schema
    library.define(str(schema).removeprefix(f"{namespace}::"))
    library.impl(name, kernel, "BackendSelect", with_keyset=True)


def reduce_reader() -> Callable[[Any, FrameType | None], str]:
    """Return a function that names a boxed reduce op, or gives "" where it cannot be read."""
    kinds: Any = dist.ReduceOp.RedOpType
    by_number: dict[int, str] = {
        int(kind): name.lower() for name, kind in kinds.__members__.items()
    }
    by_identity = {id(getattr(dist.ReduceOp, name.upper())): name for name in by_number.values()}
    functions = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor")
    callers = {id(inspect.unwrap(getattr(dist, name)).__code__) for name in functions}
    readable = any(
        schema.name == "op" and "c10d.ReduceOp" in str(schema)
        for schema in _C._jit_get_custom_class_schemas()
    )

    def read(boxed: Any, caller: FrameType | None) -> str:
        code = caller and caller.f_code
        # The caller's own argument is cheaper to read, and is there on any torch.
        if caller and id(code) in callers:
            if name := by_identity.get(id(caller.f_locals.get("op"))):
                return name
        elif (code is None or code.co_name == "_engine_run_backward") and in_backward():
            return "sum"  # Only DDP's reducer calls from C++ here, and it asks for nothing else.
        return by_number.get(boxed.op(), "") if readable else ""

    return read


def in_backward() -> bool:
    return graph_task() != -1


def source_of(work: Any) -> int:
    """Return the group rank from which a finished `recv` without a source has received."""
    return int(work._source_rank())
