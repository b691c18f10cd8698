import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from intarsia.errors import ConfigError
from intarsia_stack import data_dir
from intarsia_stack.processes import Nursery
from tests.cli.commands import is_alive, running


def test_a_new_stack_ends_the_processes_that_outlived_both_serve_and_its_reaper(tmp_path):
    command = ("serve", "--port=0", "--workers=0", "--encoders=0", "--data-dir", tmp_path)
    with ExitStack() as cleanup:
        first = cleanup.enter_context(running(tmp_path, *command))
        first.wait_for(lambda: "OpenAI API" in first.stdout, "the first stack")
        (reaper,) = first.children("intarsia-reaper")
        orphans = [child for child in first.children() if child != reaper]
        for orphan in orphans:
            cleanup.callback(end, orphan)
        reaper.kill()
        first.process.kill()
        first.process.wait()
        assert len(orphans) == 2 and all(map(is_alive, orphans))

        second = cleanup.enter_context(running(tmp_path, *command))
        second.wait_for(lambda: "OpenAI API" in second.stdout, "the second stack")
        assert not any(map(is_alive, orphans))
        assert "a killed stack left running" in second.stderr


def test_a_listed_id_that_another_program_has_taken_is_spared(tmp_path, monkeypatch):
    monkeypatch.setattr(data_dir, "ORPHAN_EXIT_SECONDS", 0)
    with ExitStack() as cleanup:
        bystander = cleanup.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0))
        (tmp_path / "children").write_text(f"{bystander.pid}\n")
        assert data_dir._locks(cleanup.enter_context((tmp_path / "children").open("rb")))
        cleanup.callback((nursery := Nursery()).close)
        with pytest.raises(ConfigError, match="still use"):
            data_dir.try_lock(tmp_path, nursery, cleanup)
        assert bystander.poll() is None


CLOSES_BESIDE_A_FORK = """
import multiprocessing, os
from intarsia_stack.processes import Child, Nursery

nursery = Nursery()
(child := Child(nursery, "sleeper", ["sleep", "600"])).start()
with multiprocessing.get_context("fork").Pool(1):
    nursery.close()
    assert os.WIFSIGNALED(os.waitpid(child.pid, 0)[1]) and not nursery.folder.exists()
"""


def test_a_stack_closes_while_its_program_has_a_pool_of_forks():
    subprocess.run([sys.executable, "-c", CLOSES_BESIDE_A_FORK], check=True, timeout=60)


def end(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
