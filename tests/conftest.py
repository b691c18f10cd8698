import logging
import os
import signal
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

pytest_plugins = [
    name for name in ("tests.support.fixtures", "tests.support.model_fixtures") if find_spec(name)
]

# A developer's own settings must not reach the services under test.
for name in [name for name in os.environ if name.startswith("INTARSIA_") and name != "INTARSIA_CACHE_DIR"]:
    del os.environ[name]

# Nor may tests read or prune the prefixes in a developer's own data folder.
_DATA_HOME = tempfile.TemporaryDirectory(prefix="intarsia-data-")
os.environ["XDG_DATA_HOME"] = _DATA_HOME.name

# Tests start hundreds of processes, each of which would compile its imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The tensors here are small, and idle threads of Torch and NumPy spin on cores that other tests need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's `&` has Ctrl-C ignored, which the commands that tests interrupt would inherit.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files with many slow tests go first, so that no core waits for a long one at the end."""
    slow_tests = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow_tests[item.path])


@pytest.fixture(autouse=True)
def _log_levels_put_back():
    """A command that runs in this process sets them, and the next test would inherit them."""
    yield
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("intarsia") and "." not in name:
            logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def shared_images():
    """The folder with `photos/` and `formats/`, which is not part of the repository."""
    folder = ROOT.parent / "shared" / "images"
    if not folder.is_dir():
        pytest.skip("needs the sample images in ../shared/images")
    return folder
