import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.errors import ConfigError, Unavailable
from intarsia.settings import load_settings
from intarsia.transport.connections import _KeepsCancellation, address_of, check, connect, queue_redis
from intarsia.transport.redis_url import parse_redis_url
from intarsia_stack.processes import free_port
from tests.deploy.topologies import PASSWORD, SENTINEL_PASSWORD, nodes, start_cluster, start_replicated


def test_a_sentinel_url_keeps_the_two_logins_apart():
    place = parse_redis_url("redis+sentinel://app:p%40ss@a,[::1]:7/my%20queue/2?sentinel_password=other\n")
    assert (place.hosts, place.primary_name) == ((("a", 26379), ("::1", 7)), "my queue")
    assert place.options == {"username": "app", "password": "p@ss", "db": 2}
    assert place.sentinel_credentials == {"username": None, "password": "other"}
    assert "p@ss" not in repr(place) and "other" not in repr(place)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost:6379", "looks like"),
        ("redis://:hunter2@host:port", "looks like"),
        ("redis+sentinel://:hunter2@host", "looks like"),
        ("redis+sentinel://:hunter2@a,,b/name", "looks like"),
        ("redis://host?pasword=hunter2", "'pasword'"),
        ("redis+sentinel://host/name?pasword=hunter2", "'pasword'"),
        ("redis+cluster://host?pasword=hunter2", "'pasword'"),
        ("redis+cluster://:hunter2@host/1", "'db' must be 0"),
        ("rediss://:hunter2@host?ssl_cert_reqs=maybe", "maybe"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        connect(url)
    assert "hunter2" not in str(raised.value)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["redis://{}h:1", "redis+sentinel://{}h:1/name", "redis+cluster://{}h:1"]),
    st.text("7/?#@:,[]%", max_size=4),
)
def test_a_password_that_was_not_encoded_never_passes_for_an_address(form, awkward):
    try:
        shown = address_of(connect(form.format(f"user:7{awkward}7@")))
    except ConfigError as error:
        assert "7" not in str(error)
    else:
        assert shown in ("h:1", "h:1/name")


def test_the_queue_refuses_a_cluster():
    with pytest.raises(ConfigError, match="--cache-url only"):
        queue_redis(load_settings(redis_url="redis+cluster://127.0.0.1:1"))


@pytest.mark.parametrize("form", ["redis+sentinel://:hunter2@{}/name", "redis+cluster://:hunter2@{}"])
async def test_with_nothing_listening_the_first_command_names_the_address(form):
    address = f"127.0.0.1:{free_port()}"
    async with connect(form.format(address)) as redis:
        with pytest.raises(Unavailable, match=f"cannot reach Redis at {address}") as raised:
            await check(redis)
    assert "hunter2" not in str(raised.value)


async def test_sentinels_speak_tls_and_say_which_password_is_wrong(certificates):
    with nodes(tls=certificates) as start:
        url = start_replicated(start, 0, 1, f"&ssl_ca_certs={certificates}/ca.pem").url
        async with connect(url) as redis:
            # More callers than connections: they wait their turn.
            assert sorted(await asyncio.gather(*(redis.incr("n") for _ in range(100)))) == [*range(1, 101)]
            assert issubclass(redis.connection_pool.connection_class, _KeepsCancellation)
        for old, cause in [
            (SENTINEL_PASSWORD, "sentinel_password"),
            (PASSWORD, "refused access: invalid"),
            ("queue", "no Sentinel names a live primary for 'wrong'"),
        ]:
            async with connect(url.replace(old, "wrong", 1)) as redis:
                with pytest.raises(Unavailable, match=cause) as raised:
                    await check(redis)
            assert "secret" not in str(raised.value)


async def test_a_cluster_over_tls_is_found_from_any_node_that_answers(certificates):
    with nodes(tls=certificates) as start:
        shards = start_cluster(start)
        hosts = f"127.0.0.1:{free_port()},{shards[0].address}"
        async with connect(
            f"rediss+cluster://:{PASSWORD}@{hosts}?ssl_ca_certs={certificates}/ca.pem"
        ) as redis:
            await asyncio.gather(*(redis.set(f"key {number}", 1) for number in range(20)))
            assert [issubclass(n.connection_class, _KeepsCancellation) for n in redis.get_nodes()] == [
                True
            ] * 2
        assert min(sizes := [shard.admin.dbsize() for shard in shards]) > 0 and sum(sizes) == 20
