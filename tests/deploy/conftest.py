import asyncio
import hashlib

import pytest
import trustme
from filelock import FileLock

from intarsia.settings import Settings


@pytest.fixture(scope="session")
def conda_forge():
    """`conda_forge("valkey-server")` is the folder of that package's programs, installed on first use."""
    import rattler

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
                except rattler.exceptions.SolverError as error:
                    pytest.skip(f"conda-forge has no {spec} for this platform: {error}")
                (prefix / ".installed").touch()
        return prefix / "bin"

    return programs


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and cert.pem and key.pem for 127.0.0.1."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder
