"""Fixtures for real Redis servers and real stacks. They import late, so the GPU check needs no Redis."""

import asyncio
import hashlib
import sys

import pytest


@pytest.fixture(scope="session")
def conda_forge():
    """`conda_forge("valkey-server")` is the folder of that package's programs, installed on first use."""
    import rattler
    from filelock import FileLock
    from rattler.exceptions import SolverError

    from intarsia.settings import Settings

    async def install(spec, prefix):
        records = await rattler.solve(
            ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    def programs(spec):
        prefix = (
            Settings().cache_dir / "test-data" / f"conda-{hashlib.sha256(spec.encode()).hexdigest()[:12]}"
        )
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.with_suffix(".lock")):
            if not (prefix / ".installed").exists():
                try:
                    asyncio.run(install(spec, prefix))
                except SolverError as error:
                    pytest.skip(f"conda-forge has no {spec} for this platform: {error}")
                (prefix / ".installed").touch()
        return prefix / "bin"

    return programs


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
