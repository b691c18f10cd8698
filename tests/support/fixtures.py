"""Fixtures for real Redis servers and real stacks. They import late, so the GPU check needs no Redis."""

import sys

import pytest


@pytest.fixture
def redis_server():
    """A Redis of this test's own, which it may kill and restart."""
    from testbed.redis_server import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """A real, empty Redis."""
    return redis_server.url


@pytest.fixture(scope="session")
def tiny_stack():
    """A worker, an encoder and a gateway on the tiny model. Shared, so leave its processes alone."""
    from testbed.stack import Stack

    with Stack(gateways=1) as stack:
        yield stack


@pytest.fixture(scope="session")
def fp32_stack():
    """The same in fp32, for answers that must equal those of Transformers."""
    from testbed.stack import Stack

    with Stack(gateways=1, precision="fp32") as stack:
        yield stack


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failed test shows the logs of the stacks that were running."""
    report = yield
    if report.failed and (module := sys.modules.get("testbed.stack")):
        report.sections.extend(("Stack logs", stack.logs()) for stack in module.RUNNING)
    return report
