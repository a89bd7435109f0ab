"""Lets Accelerate's config file hold a `safe_dist` block, which Accelerate itself would refuse."""

import functools
import json
import sys
from typing import IO, Any, NamedTuple

_KEY = "safe_dist"
_ATTRIBUTE = "_safe_dist_block"


class _Block(NamedTuple):
    """Not a bare dict, whose keys `accelerate launch` would copy into its own arguments."""

    value: object


def _open_past_bom(file: str, mode: str = "r", **options: Any) -> IO[Any]:
    if mode == "r" and options.get("encoding") == "utf-8":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def integer(loader: Any, node: Any) -> Any:
        # YAML reads 0600 as octal, and `accelerate config update` would save 1:30:00 as 5400.
        as_typed = ":" in node.value or (node.value.startswith("0") and node.value != "0")
        return node.value if as_typed else loader.construct_yaml_int(node)

    Loader.add_constructor("tag:yaml.org,2002:int", integer)
    return yaml.load(text, Loader)


def _read_block(file: str) -> _Block | None:
    with open(file, encoding="utf-8-sig") as stream:
        text = stream.read()
    if _KEY not in text:
        return None
    config = json.loads(text) if file.endswith(".json") else _parse_yaml(text)
    if _KEY not in config:
        return None
    return _Block(True if config[_KEY] is None else config[_KEY])


def _prepare_launch(launcher: dict[str, Any], block: _Block | None, file: str) -> None:
    from safe_dist_accelerate import _launch

    if block:
        _launch.hand_to_workers(block.value, file)
    if (simple := launcher.get("simple_launcher")) and not hasattr(simple, "__wrapped__"):
        launcher["simple_launcher"] = _launch.noticing_a_lone_process(simple)


def adapt(config_args: Any) -> None:
    """Must run before any other module imports `load_config_from_file` by name."""
    base, load = config_args.BaseConfig, config_args.load_config_from_file
    process, to_dict = base.process_config, base.to_dict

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
        config = load(config_file)
        file = config_args.default_config_file if config_file is None else config_file
        if block := _read_block(file):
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
    config_args.open = _open_past_bom  # `json` refuses the mark that Windows editors write.
