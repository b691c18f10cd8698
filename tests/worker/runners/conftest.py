from pkgutil import resolve_name

import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime.devices import resolve_device
from intarsia_runtime.openvino_runtime import check_openvino_device, import_openvino
from testbed.building import building_in_process


@pytest.fixture
def exports_in_process():
    with building_in_process():
        yield


@pytest.fixture
def needs_device():
    """Skips the test unless the machine has the device that the given settings name."""

    def check(**values):
        settings = load_settings(**values)
        if (
            settings.backend == "native"
            and not resolve_name("intarsia_runtime.kernels.targets:host_targets")()
        ):
            pytest.skip("this CPU cannot run the native kernels")
        try:
            resolve_device(settings)
            if settings.openvino_device != "CPU":
                pytest.importorskip("openvino")
                check_openvino_device(import_openvino().Core(), settings)
        except ConfigError as error:
            pytest.skip(error.message)

    return check
