"""The `safe_dist` block, through Accelerate's own commands, up to where workers would start."""

import json
import os
from argparse import Namespace
from datetime import timedelta
from unittest import mock

import pytest
from jobs import clean_environment

import safe_dist

launch = pytest.importorskip("accelerate.commands.launch")
yaml = pytest.importorskip("yaml")

HEAD = "distributed_type: MULTI_GPU\nnum_processes: 2\n"
BLOCK = "safe_dist:\n  timeout: 90m\n  strict: true\n  grace: 600\n"
KEYS = {"timeout": "1:30:00", "strict": "on", "grace": 600}
JSON = json.dumps({"distributed_type": "MULTI_GPU", "num_processes": 2, "safe_dist": KEYS})
MEANT = safe_dist.Settings(timeout=timedelta(minutes=90), strict=True, grace=600)


@pytest.fixture
def save(tmp_path):
    def save(text, name="config.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return save


def workers_variables(file, *options, **environment):
    seen = {}

    def start_workers(*_):
        seen.update({k: v for k, v in os.environ.items() if k.startswith("SAFE_DIST")})

    args = launch.launch_command_parser().parse_args(["--config_file", file, *options, "train.py"])
    with (
        mock.patch.dict(os.environ, clean_environment() | environment, clear=True),
        mock.patch.multiple(
            launch, multi_gpu_launcher=start_workers, simple_launcher=start_workers
        ),
    ):
        launch.launch_command(args)
    assert not hasattr(args, "timeout")
    return seen


def workers_settings(file, **environment):
    variables = workers_variables(file, **environment)
    assert variables.pop("SAFE_DIST") == "1"
    names = (name.removeprefix("SAFE_DIST_").lower() for name in variables)
    return safe_dist.Settings(**dict(zip(names, variables.values(), strict=True)))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (HEAD + BLOCK, "plain.yaml"),
        ((HEAD + BLOCK).replace("\n", "\r\n"), "crlf.yaml"),
        ("\ufeff" + BLOCK + HEAD, "bom.yml"),
        (HEAD + "safe_dist: {timeout: '5400', strict: 'yes', grace: \"600\"}", "quoted.yaml"),
        (HEAD + "safe_dist: {timeout: 1:30:00, strict: on, grace: 0600, max_wait: }", "odd.yaml"),
        (JSON, "plain.json"),
        ("\ufeff" + JSON, "bom.json"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_spelling_gives_the_same_settings_and_survives_an_update(save, text, name):
    from accelerate.commands.config.update import update_config

    file = save(text, name)
    assert workers_settings(file) == MEANT
    update_config(Namespace(config_file=file))
    with open(file) as updated:
        assert {"debug", "safe_dist"} <= yaml.safe_load(updated).keys()
    assert workers_settings(file) == MEANT


@pytest.mark.parametrize("value", ["true", "yes", "'on'", "1", "{}", ""])
def test_a_bare_yes_means_the_defaults(save, value):
    assert workers_variables(save(f"{HEAD}safe_dist: {value}\n")) == {"SAFE_DIST": "1"}


def test_who_beats_whom(save, capsys):
    assert workers_variables(save(HEAD)) == {}
    assert workers_variables(save(HEAD + "safe_dist: false"), SAFE_DIST="1") == {}
    assert workers_variables(save(HEAD + BLOCK), SAFE_DIST="0") == {"SAFE_DIST": "0"}
    assert "safe-dist" not in capsys.readouterr().err
    settings = workers_settings(save(HEAD + BLOCK), SAFE_DIST_TIMEOUT="1m", SAFE_DIST_MAX_WAIT="3h")
    assert (settings.timeout, settings.max_wait) == (MEANT.timeout, timedelta(hours=3))
    assert "overrides SAFE_DIST_TIMEOUT=1m" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("{timout: 10m}", "did you mean 'timeout'"),
        ("{timeout: soon}", "not a duration"),
        ("{timeout: yes}", "not a duration"),
        ("{on_error: rase}", "did you mean 'raise'"),
        ("{1: 2}", "unknown setting '1'"),
        ("10m", "must be true, false or a block"),
        ("[timeout]", "must be true, false or a block"),
    ],
)
def test_a_wrong_block_is_refused_by_the_launcher(save, block, complaint):
    with pytest.raises(SystemExit, match=rf"(?s){complaint}.*config\.yaml"):
        workers_variables(save(f"{HEAD}safe_dist: {block}\n"))


def test_a_word_that_is_no_switch_gets_a_notice_and_the_block_decides(save, capsys):
    assert workers_settings(save(HEAD + BLOCK), SAFE_DIST="disabled") == MEANT
    assert capsys.readouterr().err.count("SAFE_DIST='disabled'") == 1


def test_other_unknown_keys_and_missing_files_are_still_refused(save):
    for file in (save(HEAD + BLOCK + "hue: 1\n"), save('{"hue": 1, ' + JSON[1:], "config.json")):
        with pytest.raises(ValueError, match=rf"{file} had unknown keys \(\['hue'\]\)"):
            workers_variables(file)
        with pytest.raises(FileNotFoundError, match="does not exist"):
            workers_variables(file.replace("config.", "absent."))


@pytest.mark.parametrize(
    "values",
    [
        {"distributed_type": "NO", "fp16": True},
        {
            "compute_environment": "AMAZON_SAGEMAKER",
            "distributed_type": "DATA_PARALLEL",
            "ec2_instance_type": "large",
            "iam_role_name": "role",
        },
    ],
)
def test_json_gives_the_config_that_accelerates_own_reader_gives(save, values):
    file = save(json.dumps(values), "config.json")
    assert launch.load_config_from_file(file) == launch.load_config_from_file.__wrapped__(file)


def test_reading_a_config_without_launching_changes_no_variable(save):
    before = dict(os.environ)
    config = launch.load_config_from_file(save(HEAD + BLOCK))
    assert config.to_dict()["safe_dist"]["timeout"] == "90m"
    assert dict(os.environ) == before


def test_notice_when_several_processes_are_asked_for_and_one_starts(save, capsys):
    file = save(HEAD.replace("GPU", "CPU") + BLOCK)
    workers_variables(file, "--num_processes=1")
    workers_variables(file, OMPI_COMM_WORLD_SIZE="2")
    assert "safe-dist" not in capsys.readouterr().err
    workers_variables(file)
    assert "num_processes is 2, but Accelerate is starting one" in capsys.readouterr().err


@pytest.mark.parametrize("codes", ["[non-finite, replica-drift]", "non-finite replica-drift"])
def test_codes_to_ignore_reach_the_workers_with_no_space(save, codes):
    variables = workers_variables(save(f"{HEAD}safe_dist:\n  ignore: {codes}\n"))
    assert variables["SAFE_DIST_IGNORE"] == "non-finite,replica-drift"
