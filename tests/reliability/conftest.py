import pytest

from tests.reliability.rig import Rig


@pytest.fixture(scope="module")
def module_rig(request):
    with Rig(**getattr(request.module, "RIG_SETTINGS", {})) as rig:
        yield rig


@pytest.fixture
def rig(module_rig):
    """A worker and an encoder on the tiny model, with the module's RIG_SETTINGS."""
    with module_rig.for_one_test():
        yield module_rig
