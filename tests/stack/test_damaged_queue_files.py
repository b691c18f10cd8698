import re
import shlex
import shutil
import subprocess

import pytest

from testbed.redis_server import wait_until

KEYS = {f"key{number}".encode(): b"value\0\0" for number in range(5)}
WRITE_TWO = "redis.call('SET', 'a', 'x'); redis.call('SET', 'b', 'y')"


@pytest.fixture
def changes(redis_server):
    """The log of changes of a killed Redis. Its last is a script's two writes."""
    with redis_server.client() as client:
        for key, value in KEYS.items():
            client.set(key, value)
        client.eval(WRITE_TWO, 0)
    redis_server.kill()
    (path,) = redis_server.folder.glob("*/*.incr.aof")
    return path


def stored(redis_server):
    with redis_server.start().client() as client:
        return {key: client.get(key) for key in client.scan_iter()}


def refusal(redis_server):
    redis_server.process.start()
    wait_until(lambda: not redis_server.process.running)
    return redis_server.process.cause_of_death()


@pytest.mark.parametrize(("overwritten", "zeros"), [(0, 4096), (0, 3 << 20), (3, 3), (14, 4096), (25, 25)])
def test_zeros_at_the_end_lose_only_the_change_that_they_touch(
    redis_server, changes, caplog, overwritten, zeros
):
    whole = changes.read_bytes()
    changes.write_bytes(whole[: len(whole) - overwritten] + bytes(zeros))
    assert stored(redis_server) == KEYS | ({} if overwritten else {b"a": b"x", b"b": b"y"})
    assert f"{zeros} bytes of zeros" in caplog.text


def test_a_whole_file_is_left_alone(redis_server, changes, caplog):
    assert len(stored(redis_server)) == len(KEYS) + 2
    assert not caplog.text


def test_damage_in_the_middle_names_a_command_that_mends_it(redis_server, changes):
    whole = changes.read_bytes()
    at = whole.rindex(b"*", 0, whole.index(b"key3"))
    changes.write_bytes(whole[:at] + bytes(9) + whole[at + 9 :])
    (command,) = re.findall("`(.*)`", refusal(redis_server))
    subprocess.run(shlex.split(command), input=b"y\n", check=True, capture_output=True)
    assert sorted(stored(redis_server)) == [b"key0", b"key1", b"key2"]


@pytest.mark.parametrize("pattern", ["*.manifest", "*.base.rdb"])
def test_damage_that_nothing_mends_names_the_folder_to_move(redis_server, changes, pattern):
    (path,) = changes.parent.glob(pattern)
    path.write_bytes(bytes(path.stat().st_size))
    message = refusal(redis_server)
    assert f"move {redis_server.folder} away" in message and "--fix" not in message
    shutil.rmtree(redis_server.folder)
    redis_server.folder.mkdir()
    assert stored(redis_server) == {}
