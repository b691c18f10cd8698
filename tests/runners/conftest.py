from pathlib import Path

import pytest

from intarsia.devices import check_openvino_device, import_openvino, resolve_device
from intarsia.errors import ConfigError
from intarsia.settings import load_settings


@pytest.fixture(scope="session")
def runner_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("runner-cache")


@pytest.fixture(autouse=True)
def builders_can_import_test_support(monkeypatch):
    """An artifact's builder unpickles the test's family in another process."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


@pytest.fixture
def needs_device():
    """Skips the test unless the machine has the device that the given settings name."""

    def check(**values):
        settings = load_settings(**values)
        try:
            resolve_device(settings)
            if settings.openvino_device != "CPU":
                check_openvino_device(import_openvino().Core(), settings)
        except ConfigError as error:
            pytest.skip(error.message)

    return check
