"""Let Accelerate's config file hold a `safe_dist` block, which Accelerate would refuse."""

import functools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

_KEY = "safe_dist"
_ATTRIBUTE = "_safe_dist_block"


class _Block(NamedTuple):
    """Wraps the block, since `accelerate launch` copies a dict's keys into its arguments."""

    value: object


def _parse_yaml(data: bytes) -> Any:
    """Parse YAML, keeping numbers such as `0600` and `1:30:00` as the text that was typed."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def integer(loader: Any, node: Any) -> Any:
        """Construct a YAML int, unless it has a colon or a leading zero."""
        # YAML reads 0600 as octal, and `accelerate config update` would save 1:30:00 as 5400.
        as_typed = ":" in node.value or (node.value.startswith("0") and node.value != "0")
        return node.value if as_typed else loader.construct_yaml_int(node)

    Loader.add_constructor("tag:yaml.org,2002:int", integer)
    return yaml.load(data, Loader)


def _block_in(values: dict[str, Any]) -> _Block | None:
    """Return a config's `safe_dist` block, if it has one. An empty block means on."""
    if _KEY not in values:
        return None
    return _Block(True if values[_KEY] is None else values[_KEY])


def _build_config(config_args: Any, values: dict[str, Any], file: str) -> Any:
    """Build Accelerate's config object from parsed JSON.

    Accelerate's own JSON reader refuses the byte-order mark that Windows editors write.
    """
    local = values.get("compute_environment", "LOCAL_MACHINE") == "LOCAL_MACHINE"
    kind = config_args.ClusterConfig if local else config_args.SageMakerConfig
    fields = kind.process_config(dict(values))
    if unknown := sorted(fields.keys() - kind.__dataclass_fields__.keys()):
        raise ValueError(f"The config file at {file} had unknown keys ({unknown})")
    return kind(**fields)


def _prepare_launch(launcher: dict[str, Any], block: _Block | None, file: str) -> None:
    """Export the block to the workers, and wrap the launchers in the launch module's globals."""
    # Not at the top: a program that only imports Accelerate should not load safe_dist.
    from safe_dist_accelerate._deepspeed_env import clearing_stale_variables
    from safe_dist_accelerate._launch import export_settings, warning_of_single_process

    wrappers: dict[str, Any] = {"simple_launcher": warning_of_single_process}
    if block:
        export_settings(block.value, file)
        wrappers["deepspeed_launcher"] = clearing_stale_variables
    for name, wrap in wrappers.items():
        if (original := launcher.get(name)) and not hasattr(original, "__wrapped__"):
            launcher[name] = wrap(original)


def adapt(config_args: Any) -> None:
    """Patch Accelerate's `config_args` module to load, keep and save the block.

    This must run before any other module imports `load_config_from_file` by name.
    """
    load = config_args.load_config_from_file
    base = config_args.BaseConfig
    process = base.process_config
    to_dict = base.to_dict

    @functools.wraps(process)
    def process_without_block(config_dict: dict[str, Any]) -> Any:
        config_dict.pop(_KEY, None)
        return process(config_dict)

    @functools.wraps(to_dict)
    def to_dict_with_block(self: Any) -> Any:
        result = to_dict(self)
        if block := result.pop(_ATTRIBUTE, None):
            result[_KEY] = block.value
        return result

    @functools.wraps(load)
    def load_with_block(config_file: str | None) -> Any:
        """Load a config with its block, and export the block if `accelerate launch` asks."""
        file = config_args.default_config_file if config_file is None else config_file
        if file.endswith(".json") and Path(file).is_file():
            values = json.loads(Path(file).read_bytes())
            config = _build_config(config_args, values, file)
        else:
            config = load(config_file)
            values = _parse_yaml(Path(file).read_bytes())
        if block := _block_in(values):
            setattr(config, _ATTRIBUTE, block)
        # Reading a config changes nothing; launching with it does. Under `python -m` the
        # launcher is never imported, so its call is the one place to recognise it.
        caller = sys._getframe(1).f_globals
        if getattr(caller.get("__spec__"), "name", "") == "accelerate.commands.launch":
            _prepare_launch(caller, block, file)
        return config

    base.process_config = staticmethod(process_without_block)
    base.to_dict = to_dict_with_block
    config_args.load_config_from_file = load_with_block
