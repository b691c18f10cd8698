"""`intarsia serve` on Valkey, with every secret set and everything but HTTP over TLS."""

import json
import re
import signal
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest

from intarsia import Client
from intarsia.errors import IntarsiaError, Unavailable
from intarsia.settings import load_settings
from intarsia.store.codec import embedding_key
from intarsia.store.embeddings import EmbeddingStore
from intarsia.transport.connections import check, connect
from intarsia_stack.processes import free_port
from testbed.redis_server import wait_until
from tests.cli.commands import SAMPLE, run, running, the_one_line, tiny_flags
from tests.conftest import ROOT
from tests.deploy.topologies import nodes, start_cluster, start_replicated
from tests.gateway import calls

PAGE = (ROOT / "docs" / "security.md").read_text()
RULES = re.search(r"ACL SETUSER intarsia ([^`]*)", PAGE)[1].replace("PASSWORD", "acl/secret").split()
LOGIN = "intarsia:acl%2Fsecret"


def add_user(node, *more):
    node.admin.execute_command("ACL", "SETUSER", "intarsia", *RULES, *more)


def test_the_documented_user_may_run_every_command_in_a_script():
    sources = [path for suffix in ("py", "lua") for path in ROOT.glob(f"[a-z]*/intarsia*/**/*.{suffix}")]
    used = {
        name.lower() for path in sources for name in re.findall(r"redis\.p?call\('(\w+)", path.read_text())
    }
    assert len(used) > 30 and not used - {rule.removeprefix("+").partition("|")[0] for rule in RULES}


async def test_the_documented_user_stores_and_reads_large_embeddings():
    key, rows = embedding_key("large"), np.arange(3000 * 1024, dtype=np.float32).reshape(3000, 1024)
    with nodes() as start:
        add_user(node := start())
        async with connect(url := f"redis://{LOGIN}@{node.address}") as redis:
            store = EmbeddingStore(redis, load_settings(redis_url=url))
            assert await store.put(key, rows)
            np.testing.assert_array_equal((await store.get([key]))[0], rows)
        assert "cmdstat_setrange" in node.admin.info("commandstats")
        assert node.admin.acl_log() == []


async def test_the_documented_rules_suit_a_sentinel_and_a_cluster():
    with nodes() as start:
        [sentinel] = start_replicated(start, replicas=0, sentinels=1).sentinels
        sentinel.admin.execute_command("ACL", "SETUSER", "finder", "on", ">found", "+sentinel|masters")
        login = "sentinel_username=finder&sentinel_password=found"
        async with connect(f"redis+sentinel://:redis-secret@{sentinel.address}/queue?{login}") as redis:
            await check(redis)
        shards = start_cluster(start)
        for shard in shards:
            add_user(shard, *re.search(r"For a cluster, add\s+`(.*?)`", PAGE)[1].split())
        async with connect(f"redis+cluster://{LOGIN}@{shards[0].address}") as redis:
            await redis.eval("redis.call('SET', KEYS[1], 'x')", 1, "intarsia:a")
            assert await redis.mget_nonatomic(["intarsia:a", "intarsia:b"]) == [b"x", None]
        assert [shard.admin.acl_log() for shard in shards] == [[], []]


async def test_a_certificate_that_is_not_trusted_or_names_another_host_is_refused(certificates):
    with nodes(tls=certificates) as start:
        port = start().port
        for place in (f"127.0.0.1:{port}", f"localhost:{port}?ssl_ca_certs={certificates}/ca.pem"):
            async with connect(f"rediss://:redis-secret@{place}") as redis:
                with pytest.raises(Unavailable, match="certificate verify failed"):
                    await check(redis)


@pytest.mark.slow
def test_a_secured_stack_works_and_shows_no_secret(conda_forge, certificates, tmp_path, monkeypatch):
    with nodes(program=conda_forge("valkey-server") / "valkey-server", tls=certificates) as start:
        valkey, closed = start('save ""'), f"127.0.0.1:{free_port()}"
        assert "valkey_version" in valkey.admin.info()
        add_user(valkey)
        url = f"rediss://{LOGIN}@{valkey.address}?ssl_ca_certs={certificates}/ca.pem"
        settings = {
            "redis_url": url,
            "api_key": "api-secret",
            "grpc_token": "grpc-secret",
            "fetch_proxy": f"http://me:proxy-secret@{closed}",
            "allow_host": "127.0.0.1",
            "grpc_tls_cert": certificates / "cert.pem",
            "grpc_tls_key": certificates / "key.pem",
            "grpc_tls_ca": certificates / "ca.pem",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"INTARSIA_{name.upper()}", str(value))
        flags = ["--port=0", "--grpc-port=0", "--log-level=debug", "--log-format=json", "--fetch-retries=0"]
        with running(tmp_path, "serve", *tiny_flags(tmp_path), *flags) as serve:
            address = serve.wait_for(lambda: re.search(r"(http://\S+)/v1", serve.stdout), "serve")[1]
            shown = use_every_api(address, f"http://{closed}/a.png?signature=url-secret")
            assert valkey.admin.acl_log() == []

            with Client(_settings=load_settings(grpc_token="wrong-secret")) as client:
                with pytest.raises(IntarsiaError, match="--grpc-token") as refused:
                    client.embed([SAMPLE])
                shown += [str(refused.value), repr(load_settings())]
            status = run("status", "--json")
            assert len(json.loads(status.stdout)["processes"]) == 3
            wrong = run("status", INTARSIA_REDIS_URL=url.replace("acl%2F", "wrong-"))
            assert "refused access" in the_one_line(wrong)
            children = serve.children("intarsia_cli")
            assert len(children) == 3
            shown += [status.stdout, status.stderr, wrong.stderr, *(" ".join(c.cmdline()) for c in children)]

            valkey.kill()
            serve.wait_for(lambda: "Redis failed" in serve.stderr, "a process to log the outage")
            serve.process.send_signal(signal.SIGTERM)
            assert serve.process.wait(120) == 0
    assert any("job_id" in json.loads(line) for line in serve.stderr.splitlines() if line.startswith("{"))
    assert not re.findall(r".*secret(?!s_dir).*", "\n".join([*shown, serve.stdout, serve.stderr]))


def use_every_api(address, dead_url):
    """Returns the texts that a user or a scraper sees."""
    key = {"authorization": "Bearer api-secret"}
    with httpx2.Client(base_url=address, headers=key, timeout=120, trust_env=False) as http:
        for repeat in range(2):
            chunks = calls.stream(
                http, calls.chat(calls.image_part(3)), headers={"idempotency-key": str(repeat)}
            )
            assert chunks[-1].choices[0].finish_reason == "length"
        endless = http.post("/v1/jobs", json=calls.chat(**calls.ENDLESS)).json()["id"]
        assert http.post(f"/v1/jobs/{endless}/cancel").json()["status"] == "cancelled"
        with calls.openai_client(SimpleNamespace(base_url=address), "api-secret") as client:
            batch = calls.wait_for_batch(
                client, calls.start_batch(client, calls.batch_file({"a": calls.chat()}))
            )
            assert [list(lines) for lines in calls.batch_results(client, batch)] == [["a"], []]
            assert client.files.delete(client.files.list().data[0].id).deleted
        unfetched = http.post(calls.CHAT, json=calls.chat(calls.image_part(dead_url)))
        refused = http.get("/v1/models", headers={"authorization": "Bearer wrong-secret"})
        assert (unfetched.status_code, refused.status_code) == (400, 401)
        wait_until(lambda: "intarsia_tiles_encoded_total 1.0" in http.get("/metrics").text, interval=0.1)
        return [unfetched.text, refused.text, http.get("/metrics").text]
