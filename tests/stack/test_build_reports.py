import os
import subprocess

from intarsia_stack.progress import reporting_builds
from testbed.redis_server import wait_until


def test_only_builds_that_this_command_needs_are_reported(tmp_path, capsys):
    stranger, printed = os.getppid(), []
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        marks = [f"others-1.building-{stranger}", f"others-1.wanted-{stranger}"]
        marks += [f"ours-2.building-{child.pid}", f"ours-2.wanted-{child.pid}"]
        marks += [f"shared-3.building-{stranger}", f"shared-3.wanted-{child.pid}"]
        for mark in marks:
            (tmp_path / "artifacts" / mark).mkdir(parents=True)
        with reporting_builds(tmp_path):
            wait_until(lambda: printed.append(capsys.readouterr().err) or "shared" in "".join(printed))
    assert "".join(printed) == "Building for this model and machine (ours, shared by another command)\n"
