import json
import logging
import os
import re
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from intarsia.settings import Settings, flag_name, load_settings
from intarsia.telemetry.logs import configure_logging
from intarsia_cli.flags import SettingsCommand, chosen_models
from intarsia_cli.main import intarsia
from intarsia_stack.environment import child_environment, misspelt_variables
from intarsia_stack.service import plan_services
from tests.cli.commands import run, the_one_line


@pytest.fixture(autouse=True)
def restored_logging():
    root = logging.getLogger()
    loggers = [
        root,
        *(logging.getLogger(f"intarsia{s}") for s in ("", "_cli", "_gateway", "_vision", "_worker")),
    ]
    handlers, levels = root.handlers[:], [logger.level for logger in loggers]
    yield
    root.handlers[:] = handlers
    logging.captureWarnings(False)
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def parse(*arguments):
    command = click.command(cls=SettingsCommand, name="test")(lambda settings: settings)
    return command.main(list(arguments), standalone_mode=False)


def test_a_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("INTARSIA_PORT", "1")
    monkeypatch.setenv("INTARSIA_ALLOW_HOST", "a,b")
    assert (parse().port, parse().allow_host) == (1, ("a", "b"))
    settings = parse("--port", "2", "--allow-host", "c", "--allow-host", "d")
    assert (settings.port, settings.allow_host) == (2, ("c", "d"))


def test_a_flag_that_takes_one_value_says_that_it_drops_the_others(capsys):
    settings = parse(
        "--port=1", "--api-key=a", "--api-key=b", "--grpc-token=x1", "--port=2", "--grpc-token=x2"
    )
    warnings = capsys.readouterr().err
    assert settings.port == 2 and "x1" not in warnings
    assert re.findall(r"(\S+) takes one value", warnings) == ["--port", "--grpc-token"]


def test_every_command_with_flags_has_that_check():
    def leaves(command):
        if not isinstance(command, click.Group):
            return [command]
        return [
            leaf for name in command.list_commands(None) for leaf in leaves(command.get_command(None, name))
        ]

    with_flags = [each for each in leaves(intarsia) if any(isinstance(p, click.Option) for p in each.params)]
    assert len(with_flags) > 10 and all(isinstance(each, SettingsCommand) for each in with_flags)


def test_several_models_come_from_flags_or_from_commas_in_the_variable(tmp_path):
    (folder := tmp_path / "a,b").mkdir()
    assert chosen_models(load_settings(model="a,b"), ()) == ["a", "b"]
    assert chosen_models(load_settings(model="a,b"), ("c", "d", "c")) == ["c", "d"]
    assert chosen_models(load_settings(model=str(folder)), ()) == [str(folder)]


@pytest.mark.parametrize(("text", "value"), [("false", False), ("0", False), ("true", True), ("1", True)])
def test_a_switch_takes_words_and_digits(monkeypatch, text, value):
    assert parse("--graphs", text).graphs is value
    monkeypatch.setenv("INTARSIA_GRAPHS", text)
    assert parse().graphs is value
    assert parse("--graphs").graphs is True


def test_serve_lists_every_setting_and_a_role_only_its_own():
    serve, worker = (CliRunner().invoke(intarsia, [name, "--help"]).output for name in ("serve", "worker"))
    assert [name for name in Settings.model_fields if f"  {flag_name(name)} " not in serve] == []
    assert "--max-sequences" in worker
    assert "\n  --api-key " in serve
    assert "\n  --api-key " not in worker


def test_a_child_loads_the_same_settings(monkeypatch):
    monkeypatch.setenv("INTARSIA_THREADS", "3")
    settings = load_settings(api_key=("k1", "k2"), graphs=False, data_dir="/a b/ü", lease_seconds=0.5, port=0)
    monkeypatch.setattr(os, "environ", child_environment(settings))
    assert load_settings() == settings


def test_a_misspelt_variable_is_named_without_its_value(monkeypatch):
    monkeypatch.setenv("INTARSIA_APIKEY", "hunter2")
    monkeypatch.setenv("INTARSIA_PORT", "1")
    assert misspelt_variables() == [
        "INTARSIA_APIKEY is not a setting and has no effect; did you mean INTARSIA_API_KEY?"
    ]


def test_each_role_divides_the_cores_among_its_own_processes(monkeypatch):
    monkeypatch.setattr("intarsia_runtime.cpu.allowed_cores", lambda: 8)

    def plan(**values):
        return [
            (role, each.threads) for role, each in plan_services(load_settings(**values), with_gateway=False)
        ]

    assert plan(workers=2, encoders=3) == [("worker", 4)] * 2 + [("vision", 2)] * 3
    assert plan(workers=9, encoders=1) == [("worker", 1)] * 9 + [("vision", None)]
    assert plan(workers=2, encoders=0, threads=7) == [("worker", 7)] * 2


def test_log_lines_carry_the_job_id_and_cannot_be_forged(capsys):
    log = logging.getLogger("intarsia_worker.test")
    configure_logging(load_settings(log_format="json"), "worker")
    log.info("a\nb", extra={"job_id": "job_1"})
    logging.getLogger("some_library").info("GET /photo?token=secret")
    entry = json.loads(capsys.readouterr().err)
    assert (entry["message"], entry["job_id"], entry["role"]) == ("a\nb", "job_1", "worker")

    configure_logging(load_settings(), "worker")
    log.info("a\nb\x1b[2J", extra={"job_id": "job_1"})
    assert capsys.readouterr().err.endswith(" worker: a\\nb\\x1b[2J [job job_1]\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--port", "many"], "--port"),
        (["serve", "--prot", "1"], "--port"),
        (["serve", "--alias", "gpt-4o"], "NAME=MODEL"),
        (["serve", "--alias", "x=a", "--alias", "x=b"], "x is given to both a and b"),
        (["serve", "--model", "a", "--model", "b", "--default-model", "c"], "c names none of the models"),
        (["serve", "--model", "a", "--model", "b", "--revision", "v2"], "--revision is for one model"),
        (["serve", "--model", "a", "--model", "b", "--draft-model", "c"], "--draft-model is for one model"),
        (["worker"], "--redis-url"),
        (["ask"], "QUESTION"),
    ],
)
def test_a_bad_command_line_gets_one_line(arguments, cause):
    assert cause in the_one_line(run(*arguments))


def test_finding_a_gguf_file_does_not_keep_the_services_waiting_for_numpy():
    program = "import sys, intarsia_runtime.checkpoints.gguf.finding; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_help_loads_no_heavy_library():
    heavy = "{'torch', 'openvino', 'numpy', 'redis', 'grpc', 'fastapi', 'huggingface_hub'}"
    program = (
        "import sys; from intarsia_cli.main import intarsia;"
        "intarsia.main(['--help'], standalone_mode=False);"
        f"sys.exit(str({heavy} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ("serve" in result.stdout, result.stderr) == (True, "set()\n")


def test_the_shell_completes_a_setting():
    assert "_INTARSIA_COMPLETE" in run("completion", "zsh").stdout
    result = run(
        _INTARSIA_COMPLETE="bash_complete", COMP_WORDS="intarsia serve --precision fp", COMP_CWORD="3"
    )
    assert result.stdout.split() == ["plain,fp32", "plain,fp16"]
