import subprocess
import sys

import pytest

from intarsia.errors import ConfigError
from intarsia_runtime import backends
from intarsia_runtime.parts import need
from tests.conftest import ROOT


def left_out(parts):
    return subprocess.run(
        [sys.executable, "deploy/left_out.py", parts], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("parts", "absent"),
    [
        ("", "torch transformers openvino nncf"),
        ("torch", "transformers openvino nncf"),
        ("openvino", "transformers"),
        ("transformers, torch, openvino", ""),
    ],
)
def test_an_image_has_only_the_back_ends_that_are_asked_for(parts, absent):
    assert left_out(parts).stdout.split() == absent.split()


def test_an_unknown_part_stops_the_build():
    done = left_out("tourch")
    assert done.returncode == 1 and "there is no part tourch" in done.stderr


def test_a_model_that_needs_a_part_says_how_to_get_it_into_the_image(tmp_path, monkeypatch):
    (tmp_path / "left-out.txt").write_text(left_out("torch").stdout)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(backends, "find_spec", lambda name: None)
    need("torch")
    with pytest.raises(ConfigError, match="build the image with PARTS=openvino"):
        need("openvino")
    assert backends.not_installed("openvino").fix == "build the image with PARTS=openvino"
