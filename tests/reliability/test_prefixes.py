"""A long prompt is computed once for the fleet, whichever process dies, unless it asks not to be stored."""

import json
import random

import pytest

from intarsia.prefixes.upkeep import DELETED_AT_KEY
from testbed.redis_server import wait_until
from tests.cli.commands import run, tiny_flags
from tests.gateway.calls import chat, openai_client, user

pytestmark = pytest.mark.slow

RIG_SETTINGS = {"gateways": 1, "encoders": 1, "max_step_tokens": 512}
RUN = 64


def long_text(seed):
    return "".join(random.Random(seed).choices("abcdefg ", k=1000))


@pytest.fixture
def client(rig):
    with openai_client(rig.gateways[0]) as client:
        yield client


def ask(client, text, **fields):
    return client.chat.completions.create(**chat(messages=[user(text)], logprobs=True, **fields))


def num_runs(reply):
    return (reply.usage.prompt_tokens - 1) // RUN


def files(worker):
    return set((worker.settings.data_dir / "prefixes").glob("*"))


def shared_keys(rig):
    with rig.cache.client() as redis:
        return redis.keys("*:prefix:*-*")


def test_a_prefix_outlives_a_kill_and_damage_and_reaches_another_machine(rig, client, tmp_path):
    def is_served_by_the_stores():
        reply = ask(client, long_text(1))
        assert reply.choices == first.choices
        return reply.usage.prompt_tokens_details.cached_tokens == num_runs(first) * RUN > 512

    first, (worker,) = ask(client, long_text(1)), rig.workers
    wait_until(lambda: len(files(worker)) == len(shared_keys(rig)) == num_runs(first))
    other = rig.add("worker", data_dir=tmp_path)  # it shares only Redis
    worker.kill()
    assert is_served_by_the_stores()
    wait_until(lambda: {path.name for path in files(other)} == {path.name for path in files(worker)})
    other.kill()

    damaged = sorted(files(worker))[0]
    damaged.write_bytes(damaged.read_bytes()[::-1])
    worker.restart()
    assert is_served_by_the_stores()  # with that entry from Redis
    assert rig.wait_for_metric("intarsia_prefix_faults_total", 1, store="disk", cause="damaged") == 1
    wait_until(damaged.exists)
    rig.wait_for_metric("intarsia_prefix_loaded_tokens_total", num_runs(first) * RUN)  # a kill would lose it

    rig.cache.pause()
    try:
        worker.restart()
        assert is_served_by_the_stores()
    finally:
        rig.cache.resume()
    assert rig.wait_for_metric("intarsia_prefix_loaded_tokens_total", 2 * num_runs(first) * RUN)


def test_what_is_not_to_be_stored_leaves_none_and_a_deletion_removes_what_was(rig, client):
    rig.workers[0].restart()  # so that no store is resting
    before = files(worker := rig.workers[0])
    ask(client, long_text(2), store=False)
    ask(client, long_text(3), prompt_cache_retention="in_memory")
    client.responses.create(input=long_text(4), max_output_tokens=16, store=False)
    client.responses.create(input=long_text(5), max_output_tokens=16, store=False, background=True)
    ask(client, long_text(2), store=False)
    for path, fields in {
        "/v1/completions": {"prompt": long_text(8), "max_tokens": 1},
        "/v1/messages": {"messages": [user(long_text(9))], "max_tokens": 1},
        "/api/generate": {"prompt": long_text(10), "stream": False, "options": {"num_predict": 1}},
    }.items():
        url = str(client.base_url.join(path))
        client.post(url, cast_to=object, body={"model": chat()["model"], "store": False, **fields})
    stored = client.responses.create(input=long_text(6), max_output_tokens=16)
    count = len(before) + (stored.usage.input_tokens - 1) // RUN
    wait_until(lambda: len(shared_keys(rig)) >= count)
    assert len(files(worker)) == len(shared_keys(rig)) == count

    client.responses.delete(stored.id)
    worker.restart()  # which sweeps at once
    wait_until(lambda: not files(worker) and not shared_keys(rig))
    rig.redis.delete(DELETED_AT_KEY)
    client.files.delete(client.files.create(file=b"text", purpose="user_data").id)
    assert rig.redis.exists(DELETED_AT_KEY)


def test_ask_finds_the_prefix_of_its_last_run_until_the_cache_is_pruned(tmp_path):
    def cache(*arguments):
        return run("cache", *arguments, "--data-dir", tmp_path, "--cache-dir", tmp_path / "none").stdout

    command = ("ask", long_text(7), "--json", "--max-tokens=1", *tiny_flags(tmp_path))
    first, second = (json.loads(run(*command).stdout) for _ in range(2))
    assert (first["usage"]["cached_tokens"], first["text"]) == (0, second["text"])
    assert second["usage"]["cached_tokens"] == (first["usage"]["prompt_tokens"] - 1) // RUN * RUN
    size = sum(path.stat().st_size for path in (tmp_path / "prefixes").iterdir())
    assert cache("prune") == "Freed 0.0 MiB\n"
    assert [each["bytes"] for each in json.loads(cache("list", "--json"))] == [size]
    cache("prune", "--all")
    assert not any((tmp_path / "prefixes").iterdir())
