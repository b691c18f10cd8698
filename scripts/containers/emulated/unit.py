"""The systemd unit, taken from the manual's own text and run as the manual says."""

import re
import subprocess
from pathlib import Path

from scripts.containers import ROOT, Failure, require
from scripts.containers.checks import QUESTION, SAMPLE
from scripts.containers.emulated.roots import USER, write
from scripts.containers.gateway import Gateway, chat, wait_for

HOME = Path("/home", USER)


def documented_unit() -> str:
    pages = (path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
    [unit] = [unit for page in pages for unit in re.findall(r"```ini\n(\[Unit\]\n.*?)```", page, re.S)]
    return unit


def as_user(*command: str) -> str:
    variables = f"XDG_RUNTIME_DIR=/run/user/{HOME.stat().st_uid}"
    done = subprocess.run(["runuser", "-u", USER, "env", "--", variables, *command], stdout=-1, text=True)
    if done.returncode:
        raise Failure(f"`{' '.join(command)}` exited with {done.returncode}")
    return done.stdout.strip()


def state(name: str) -> str:
    return as_user("systemctl", "--user", "show", "intarsia", "--value", f"--property={name}")


def show_log() -> None:
    subprocess.run(["journalctl", "--no-pager", "--lines=40", "_SYSTEMD_USER_UNIT=intarsia.service"])


def check_unit(gateway: Gateway, settings: str) -> None:
    """Leaves it running."""
    write(HOME / ".config", {"systemd/user/intarsia.service": documented_unit(), "intarsia.env": settings})
    subprocess.run(["chown", "-R", f"{USER}:", HOME / ".config", HOME / ".cache"], check=True)
    subprocess.run(["loginctl", "enable-linger", USER], check=True)
    wait_for(Path(f"/run/user/{HOME.stat().st_uid}/bus").exists, "the user's systemd")
    as_user("systemctl", "--user", "enable", "--now", "intarsia")
    gateway.wait_until_ready()
    job = gateway.submit(chat(QUESTION, SAMPLE))
    answer = gateway.finished(job)["choices"]
    require(answer[0]["message"]["content"], "the manual's systemd unit serves, with its file of settings")
    as_user("systemctl", "--user", "kill", "--kill-whom=main", "--signal=SIGKILL", "intarsia")
    wait_for(lambda: state("NRestarts") == "1", "systemd to restart the service", every=3)
    gateway.wait_until_ready()
    require(gateway.finished(job)["choices"] == answer, "once killed it is restarted, and has kept its job")


def check_stop() -> None:
    as_user("systemctl", "--user", "stop", "intarsia")
    require(state("Result") == "success", f"the unit stops cleanly ({state('Result')})")
