"""In `accelerate launch`, validate the block and pass it to the workers as variables."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import safe_dist
from _safe_dist_shared import debug, parse_switch, say, switch, switch_complaint

_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def processes_launched() -> int:
    """Return the world size that a launcher's variables give, or 1."""
    sizes = (os.environ.get(name, "").strip() for name in _SIZE_VARIABLES)
    return max((int(size) for size in sizes if size.isdecimal()), default=1)


def _settings_in(block: object) -> dict[str, object] | None:
    """Return a block's settings, or None if it turns safe_dist off."""
    if isinstance(block, dict):
        return {str(name): value for name, value in block.items()}
    wanted = parse_switch(block)
    if wanted is None:
        raise ValueError(
            f"safe-dist: safe_dist is {block!r}, but must be true, false or a block of settings "
            "such as 'timeout: 10m'"
        )
    return {} if wanted else None


def _variables(keys: dict[str, object]) -> dict[str, str]:
    """Validate the settings, and return each given one as text for its variable."""
    settings = safe_dist.Settings(**keys)
    given = (name for name, value in keys.items() if value is not None)
    return {name: _as_text(getattr(settings, name)) for name in given}


def _as_text(value: object) -> str:
    """Format a setting without spaces, since DeepSpeed's launcher drops such values."""
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.15g}"
    return ",".join(sorted(value)) if isinstance(value, frozenset) else str(value)


def export_settings(block: object, file: str) -> None:
    """Set the `SAFE_DIST*` variables from a block, or exit if the block is invalid."""
    try:
        keys = _settings_in(block)
        variables = _variables(keys or {})
    except ValueError as error:
        raise SystemExit(f"{error}\n  in the safe_dist block of {file}") from None
    if switch() is False:
        debug(f"standing down: SAFE_DIST is off, which beats {file}")
        return
    if complaint := switch_complaint():
        say(complaint)  # The workers will not see the word.
    debug(f"{file} turns safe_dist {'off' if keys is None else 'on'} for the workers")
    if keys is None:
        os.environ.pop("SAFE_DIST", None)
        return
    os.environ["SAFE_DIST"] = "1"
    for name, value in variables.items():
        variable = f"SAFE_DIST_{name.upper()}"
        if (old := os.environ.get(variable, "")) not in ("", value, keys[name]):
            say(f"{name}: {keys[name]} in {file} overrides {variable}={old}")
        os.environ[variable] = value


def warning_of_single_process(simple_launcher: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap `simple_launcher` to warn when it starts one process where more were asked for."""

    @functools.wraps(simple_launcher)
    def launch(args: Any) -> None:
        asked = int(args.num_processes or 1)
        machines = int(args.num_machines or 1)
        by_mpi = getattr(args, "mpirun_hostfile", None) or processes_launched() > 1
        if switch() and asked > machines and not by_mpi:
            say(
                f"num_processes is {asked}, but Accelerate is starting one process here. "
                "To train on CPUs without mpirun, use distributed_type: MULTI_GPU with "
                "ACCELERATE_USE_CPU=true"
            )
        simple_launcher(args)

    return launch
