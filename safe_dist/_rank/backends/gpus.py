"""Work out which GPUs a process can see, without starting CUDA."""

from collections.abc import Sequence


def visible_gpus(setting: str | None, machine: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return the node's UUIDs that CUDA_VISIBLE_DEVICES leaves visible, or None if unknown.

    CUDA stops at the first entry that names no device.
    """
    if setting is None:
        return None if machine is None else tuple(machine)
    visible = []
    for entry in (part.strip() for part in setting.split(",")):
        if entry.startswith("MIG-"):
            visible.append(entry)
        elif not entry or entry.startswith("-"):
            break
        elif machine is None:
            return None
        elif entry.isdecimal() and int(entry) < len(machine):
            visible.append(machine[int(entry)])
        elif len(matches := [uuid for uuid in machine if uuid.startswith(entry)]) == 1:
            visible.append(matches[0])
        else:
            break
    return tuple(dict.fromkeys(visible))
