"""Which addresses and ports a stack takes. Nothing here listens beyond loopback."""

import socket
import sys

import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.transport.exposure import is_exposed
from intarsia_stack.processes import MAX_HELD_PORTS, free_port
from intarsia_stack.service import plan_services
from tests.cli.commands import run, the_one_line


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("gateway", "INTARSIA_API_KEY"),
        ("serve", "INTARSIA_API_KEY"),
        ("vision", "INTARSIA_GRPC_TOKEN"),
        ("serve --api-key=k", "INTARSIA_GRPC_TOKEN"),
    ],
)
def test_no_role_starts_beyond_loopback_without_its_secret(command, variable, tmp_path):
    result = run(*command.split(), "--host=192.0.2.1", f"--redis-url=unix://{tmp_path}/absent")
    assert f"set {variable}, or pass --allow-unauthenticated" in the_one_line(result)


def test_loopback_a_secret_or_the_flag_is_enough():
    def exposed(host, **more):
        return is_exposed(load_settings(host=host, **more), "api_key")

    assert all(map(exposed, ["0.0.0.0", "::", "[::]", "", "192.0.2.1"]))
    assert not any(map(exposed, ["127.0.0.1", "::1", "[::1]", "localhost"]))
    assert not exposed("0.0.0.0", api_key="k") and not exposed("0.0.0.0", allow_unauthenticated=True)


@pytest.mark.parametrize(("token", "host"), [(None, "127.0.0.1"), ("t", "0.0.0.0")])
def test_a_key_opens_the_gateway_and_only_a_token_the_encoder(token, host):
    plan = dict(plan_services(load_settings(host="0.0.0.0", api_key="k", grpc_token=token), True))
    assert (plan["gateway"].host, plan["vision"].host) == ("0.0.0.0", host)


def test_a_secret_is_read_from_its_file_unless_its_variable_is_set(tmp_path, monkeypatch):
    (tmp_path / "INTARSIA_API_KEY").write_text("one,two\n")
    (tmp_path / "INTARSIA_GRPC_TOKEN").write_text("filed\n")
    monkeypatch.setenv("INTARSIA_API_KEY", "")
    monkeypatch.setenv("INTARSIA_GRPC_TOKEN", "given")
    settings = load_settings(secrets_dir=tmp_path)
    assert (settings.api_key, settings.grpc_token) == (("one", "two"), "given")
    with pytest.raises(ConfigError, match="is no folder"):
        load_settings(secrets_dir=tmp_path / "absent")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can hold a port for another socket")
def test_a_free_port_is_given_to_nobody_else_and_its_server_can_restart():
    ports = {free_port() for _ in range(MAX_HELD_PORTS)}
    assert len(ports) == MAX_HELD_PORTS
    for _ in range(2000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in ports
    for _ in range(2):
        socket.create_server(("127.0.0.1", min(ports))).close()
