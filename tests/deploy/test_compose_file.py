"""There may be no Docker engine, so the services' commands run as processes, on loopback."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import psutil
import pytest
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

from intarsia.settings import ENV_PREFIX, Settings, load_settings
from intarsia_stack.processes import Child, Nursery, free_port
from testbed.redis_server import wait_until
from testbed.stack import DEFAULTS, START_TIMEOUT
from tests.conftest import ROOT
from tests.gateway.calls import CHAT, chat, complete, image_part
from tests.support.disk import on_disk

DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()
LAST_STAGE = DOCKERFILE.rpartition("\nFROM ")[2]
ROLES = ("vision", "worker", "gateway")


@pytest.fixture
def compose(conda_forge, tmp_path):
    """The services as Compose itself reads them, in a copy that has `variables` as its .env."""
    program = conda_forge("docker-compose") / "docker-compose"
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy")

    def services(*arguments, **variables):
        (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        command = [program, "-f", "docker-compose.yml", *arguments, "config", "--format", "json"]
        result = subprocess.run(command, cwd=tmp_path, env={"HOME": tmp_path}, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout.replace("$$", "$"))["services"]

    return services


def image_environment():
    pairs = (pair for line in re.findall(r"^ENV (.*)", LAST_STAGE, re.M) for pair in shlex.split(line))
    return dict(pair.split("=", 1) for pair in pairs if pair.startswith(ENV_PREFIX))


def unknown_settings(names):
    return {
        n
        for n in names
        if n.startswith(ENV_PREFIX) and n[len(ENV_PREFIX) :].lower() not in Settings.model_fields
    }


def test_only_the_gateway_is_published_and_roles_can_be_scaled(compose):
    services = compose()
    assert set(services) == {"secrets", "queue", "cache", *ROLES}
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert [(name, port["host_ip"]) for name, [port] in published.items()] == [("gateway", "127.0.0.1")]
    del services["secrets"]
    for service in services.values():
        assert service["restart"] == "unless-stopped" and "container_name" not in service
    assert re.search(r"^USER [1-9]", LAST_STAGE, re.M)


@pytest.mark.parametrize("override", ["nvidia", "intel"])
def test_a_gpu_override_names_real_settings_and_build_arguments(compose, override):
    services = compose("-f", f"deploy/compose/{override}.yml", RENDER_GROUP=109)
    for service in (services["vision"], services["worker"]):
        assert service.get("devices") or service["deploy"]["resources"]["reservations"]["devices"]
        assert [other.get("image") for other in services.values()].count(service["image"]) == 1
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert set(service["build"]["args"]) <= set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.M))
        assert "INTARSIA_REDIS_URL" in service["environment"] and not unknown_settings(service["environment"])


def test_the_monitoring_profile_mounts_files_that_exist(compose):
    services = compose("--profile", "monitoring")
    mounts = [
        m for name in ("prometheus", "grafana") for m in services[name]["volumes"] if m["type"] == "bind"
    ]
    assert len(mounts) == 3 and all(Path(mount["source"]).is_file() for mount in mounts)
    [job] = yaml.safe_load(Path(mounts[0]["source"]).read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"gateway:{services['gateway']['ports'][0]['target']}"]}]


class Container(Child):
    """A service's own command, environment and health check. Only addresses and paths are moved."""

    def __init__(self, nursery, name, service, ports, path):
        folder = nursery.folder / name
        for each in (folder, nursery.folder / "secrets"):
            each.mkdir(exist_ok=True)
        places = {"/data": folder, "/secrets": nursery.folder / "secrets", "/queue": nursery.folder / "queue"}
        places |= {"/config": folder, "/tmp/intarsia-health": folder / "health"}

        def moved(text):
            text = re.sub(r"@(queue|cache):6379", lambda match: f"@127.0.0.1:{ports[match[1]]}", text)
            text = text.replace("port 6379", "bind 127.0.0.1\nport 6379").replace("0.0.0.0", "127.0.0.1")
            text = re.sub(rf"(?<![\w/-])({'|'.join(places)})\b", lambda match: str(places[match[1]]), text)
            return re.sub(r"(port|-p) 6379", rf"\1 {ports.get(name)}", text)

        for script in (Path(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind"):
            (folder / script.name).write_text(moved(script.read_text()))
        is_role = "build" in service
        given = {**(image_environment() if is_role else {}), **service.get("environment", {})}
        assert not unknown_settings(given)
        self.environment = {**os.environ, "PATH": path, **{key: moved(text) for key, text in given.items()}}
        if is_role:
            self.environment |= {"INTARSIA_PORT": str(ports["gateway"]), "INTARSIA_GRPC_PORT": "0"}
        entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", LAST_STAGE, re.M)[1]) if is_role else []
        kind, check = service.get("healthcheck", {"test": ["CMD-SHELL", "false"]})["test"]
        assert kind == "CMD-SHELL"
        self._check = moved(check)
        command = [*map(moved, (service.get("entrypoint") or entrypoint) + service["command"])]
        super().__init__(nursery, name, command, self.environment, nursery.folder / f"{name}.log")

    def wait_until_done(self):
        wait_until(lambda: not self.running, what=f"{self.name} to end")
        assert self.exit_status == 0, self.log_file.read_text()

    def is_healthy(self):
        return (
            subprocess.run(["sh", "-c", self._check], env=self.environment, capture_output=True).returncode
            == 0
        )

    def wait_until_healthy(self):
        def is_up():
            assert self.running, self.log_file.read_text()
            return self.is_healthy()

        wait_until(is_up, START_TIMEOUT, f"{self.name} to be healthy", interval=0.1)


@pytest.mark.slow
def test_the_services_start_in_order_answer_a_question_and_stop(compose, conda_forge, tiny_model):
    tiny = {f"{ENV_PREFIX}{name.upper()}": value for name, value in DEFAULTS.items() if name != "allow_host"}
    services = compose(INTARSIA_MODEL=tiny_model, INTARSIA_API_KEY="key-secret", **tiny)
    ports = {name: free_port() for name in ("queue", "cache", "gateway")}
    path = os.pathsep.join(map(str, [Path(sys.executable).parent, conda_forge("redis-server"), os.defpath]))
    order = TopologicalSorter({name: service.get("depends_on", {}) for name, service in services.items()})
    with ExitStack() as cleanup:
        nursery, containers = Nursery(), {}
        cleanup.callback(nursery.close)
        (logs := nursery.folder / "queue" / "appendonlydir").mkdir(0o700, parents=True)  # as 0.2 left it
        for name in order.static_order():
            for needed, how in services[name].get("depends_on", {}).items():
                if how["condition"] == "service_healthy":
                    containers[needed].wait_until_healthy()
                elif how["condition"] == "service_completed_successfully":
                    containers[needed].wait_until_done()
            container = containers[name] = Container(nursery, name, services[name], ports, path)
            assert not container.is_healthy()
            container.start()
            cleanup.callback(container.kill)
        del containers["secrets"]
        password = (nursery.folder / "secrets" / "redis_password").read_text()
        for container in containers.values():
            container.wait_until_healthy()
            assert not re.search(f"{password}|key-secret", " ".join(psutil.Process(container.pid).cmdline()))

        address, key = f"http://127.0.0.1:{ports['gateway']}", {"authorization": "Bearer key-secret"}
        with httpx2.Client(base_url=address, timeout=120, trust_env=False) as http:
            wait_until(lambda: http.get("/readyz").status_code == 200)
            assert http.post(CHAT, json=chat()).status_code == 401
            assert (
                complete(http, chat(image_part(1), "What is this?"), headers=key).usage.completion_tokens == 8
            )
            assert_dashboard_fits(http.get("/metrics").text)
            upload = {"files": {"file": b"PRIVATE"}, "data": {"purpose": "vision"}, "headers": key}
            file_id = http.post("/v1/files", **upload).json()["id"]
            assert http.delete(f"/v1/files/{file_id}", headers=key).status_code == 200
        assert all(each.stat().st_mode & 0o004 for each in (logs, *logs.iterdir()))
        assert b"PRIVATE" in on_disk(nursery.folder / "queue")
        for name in ("queue", "cache"):
            with (
                redis.Redis("127.0.0.1", ports[name], retry=None) as client,
                pytest.raises(redis.AuthenticationError),
            ):
                client.ping()

        for name, container in reversed(containers.items()):
            container.send_signal(signal.SIGTERM)
            wait_until(lambda container=container: not container.running, what=f"{name} to stop")
            assert container.exit_status == 0 and not container.is_healthy()
        assert b"PRIVATE" not in on_disk(nursery.folder / "queue")
        for name in ROLES:
            lines = containers[name].log_file.read_text().splitlines()
            assert {json.loads(line)["role"] for line in lines} == {name}


@pytest.mark.parametrize(("overwritten", "kept"), [(0, [b"first", b"last"]), (3, [b"first"])])
def test_the_queue_starts_after_a_power_cut_left_zeros_in_its_log(compose, conda_forge, overwritten, kept):
    with closing(Nursery()) as nursery:
        path, ports = f"{conda_forge('redis-server')}:{os.defpath}", {"queue": free_port()}
        queue = Container(nursery, "queue", compose()["queue"], ports, path)
        (nursery.folder / "secrets" / "redis_password").write_text("word")
        (logs := nursery.folder / "queue" / "appendonlydir").mkdir()
        (logs / "appendonly.aof.manifest").write_text("file appendonly.aof.1.incr.aof seq 1 type i\n")
        whole = b"".join(
            b"*2\r\n$4\r\nINCR\r\n$%d\r\n%b\r\n" % (len(key), key) for key in (b"first", b"last")
        )
        (logs / "appendonly.aof.1.incr.aof").write_bytes(whole[: len(whole) - overwritten] + bytes(4096))
        queue.start()
        try:
            queue.wait_until_healthy()
            with redis.Redis("127.0.0.1", ports["queue"], password="word") as client:
                assert sorted(client.keys()) == kept
        finally:
            queue.kill()


def test_each_stack_makes_secrets_of_its_own_and_keeps_them(compose):
    def made(nursery, **variables):
        ports = {"queue": 1, "cache": 2}
        container = Container(nursery, "secrets", compose(**variables)["secrets"], ports, os.defpath)
        container.start()
        container.wait_until_done()
        settings = load_settings(secrets_dir=nursery.folder / "secrets")
        return urlsplit(settings.redis_url).password, settings.grpc_token, settings.engine_api_key

    with closing(Nursery()) as one, closing(Nursery()) as other:
        first = made(one)
        assert len({*first, *made(other)}) == 6 and all(len(secret) == 48 for secret in first)
        assert made(one) == first and made(one, REDIS_PASSWORD="mine") == ("mine", *first[1:])


@pytest.mark.parametrize(
    ("address", "allowed"), [("", "true"), ("[::1]:9000", "true"), ("0.0.0.0:8000", ""), ("8000", "")]
)
def test_the_gateway_needs_a_key_unless_it_is_published_on_loopback(compose, address, allowed):
    gateway = compose(HTTP_ADDRESS=address)["gateway"]
    command = [part.replace("exec intarsia", "exec printenv") for part in gateway["entrypoint"]]
    variable = "INTARSIA_ALLOW_UNAUTHENTICATED"
    shown = subprocess.run([*command, variable], env=gateway["environment"], capture_output=True, text=True)
    assert (shown.stdout.strip(), shown.stderr) == (allowed, "")


def assert_dashboard_fits(metrics):
    exposed = {sample.name for family in text_string_to_metric_families(metrics) for sample in family.samples}
    dashboard = json.loads((ROOT / "deploy/monitoring/grafana/dashboard.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    named = set(re.findall(r"intarsia_\w+", queries))
    assert len(named) > 15 and named <= exposed


def test_the_image_finds_the_driver_where_gke_mounts_it():
    assert "\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n" in LAST_STAGE
