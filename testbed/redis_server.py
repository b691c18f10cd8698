"""A real Redis for tests."""

import signal
import time
from functools import cache

import redis

from intarsia.settings import Settings
from intarsia_stack.processes import Nursery
from intarsia_stack.redis_binary import ensure_redis
from intarsia_stack.redis_server import EmbeddedRedis


@cache
def redis_program():
    return ensure_redis(Settings().cache_dir)


def wait_until(condition, timeout=60, what="the condition", interval=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return value


class RedisServer:
    """`with RedisServer() as server`: `url`, `kill`, `stop`, `start` and `restart`, on the same data and URL.

    It has an append-only file. Options are Redis's own: `RedisServer(maxmemory="8mb", port=free_port())`.
    """

    def __init__(self, name="test", **options):
        options = {key.replace("_", "-"): str(value) for key, value in options.items()}
        options = {"appendonly": "yes", "appendfsync": "no", "bind": "127.0.0.1", **options}
        self._nursery = Nursery()
        self.folder = self._nursery.folder / "data"
        self.process = EmbeddedRedis(self._nursery, name, redis_program(), self.folder, options)
        self.url = self.process.url

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    def start(self):
        def answers():
            assert self.process.running, self.process.cause_of_death()
            return self.process.answers()

        if not self.process.running:
            self.process.start()
        wait_until(answers, what="Redis to start", interval=0.003)
        return self

    def client(self):
        """A synchronous client."""
        return redis.Redis.from_url(self.url)

    def kill(self):
        self.process.kill()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not self.process.running, what="Redis to stop")

    def restart(self):
        self.kill()
        self.start()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()
        self._nursery.close()
