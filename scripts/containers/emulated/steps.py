"""The guest's side of the emulated check: `python3 -m scripts.containers.emulated.steps STEP`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.containers import ROOT, Failure, require
from scripts.containers.checks import check_stack, logs_on_failure
from scripts.containers.compose import ROLES, Compose, write_override
from scripts.containers.emulated import power, unit
from scripts.containers.gateway import Gateway

GATEWAYS = {"compose": Gateway("127.0.0.1:8001", "key-of-compose"), "serve": Gateway("127.0.0.1:8000", "key")}
# A tiny model, and long timeouts. At the second boot the guest's slow clock jumps to the host's time.
SETTINGS = """INTARSIA_MODEL=/model
INTARSIA_THREADS=1
INTARSIA_KV_CACHE_MB=64
INTARSIA_LEASE_SECONDS=20
INTARSIA_ENGINE_TIMEOUT_SECONDS=1800
INTARSIA_IMAGE_WAIT_SECONDS=600
INTARSIA_WORKER_GRACE_SECONDS=600
INTARSIA_STRANDED_SECONDS=600
INTARSIA_JOB_DEADLINE_SECONDS=86400
INTARSIA_RESULT_TTL_SECONDS=86400
"""
# A health check starts a process in a container, which takes this machine a second or two.
SLOW = {
    "healthcheck": {"start_interval": "10s", "interval": "2m", "timeout": "10m"},
    "stop_grace_period": "10m",
}


def open_compose() -> Compose:
    (ROOT / ".env").write_text(SETTINGS)
    services = dict.fromkeys(("queue", "cache"), SLOW)
    services |= {role: {**SLOW, "volumes": ["/model:/model:ro"]} for role in ROLES}
    (slow := Path("/tmp/slow.yml")).write_text(json.dumps({"services": services}))
    images = write_override(Path("/tmp/images.yml"), "debian-base", "debian-redis")
    return Compose("docker", "intarsia", GATEWAYS["compose"], [images, slow])


def stack() -> None:
    compose = open_compose()
    subprocess.run("docker --version; docker compose version", shell=True, check=True)
    for name in ("base", "redis"):
        if not compose.ask_engine("images", "--quiet", f"debian-{name}"):
            path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"
            compose.ask_engine("import", f"--change={path}", f"/supplies/{name}.tar", f"debian-{name}")
    compose("down")  # an earlier run's containers, which --keep-layers keeps too
    found = check_stack(compose, right_word=None)
    require(not found["large_packages"], "the image did all that with neither Torch nor OpenVINO")


def serve() -> None:
    # In place of `intarsia prepare`, which would take minutes to build the same files again.
    shutil.copytree("/kept/volumes/intarsia_models/_data/.cache", unit.HOME / ".cache", dirs_exist_ok=True)
    own = f"INTARSIA_DATA_DIR=/kept/serve/data\nINTARSIA_API_KEY={GATEWAYS['serve'].key}\n"
    unit.check_unit(GATEWAYS["serve"], SETTINGS + own)


def recover(*acknowledged: str) -> None:
    with logs_on_failure(compose := open_compose()):
        power.check_jobs(GATEWAYS, list(acknowledged))
    unit.check_stop()
    compose("down")
    subprocess.run(["sync"], check=True)


if __name__ == "__main__":
    steps = {"stack": stack, "unit": serve, "write": lambda: power.send_jobs(GATEWAYS), "recover": recover}
    try:
        steps[sys.argv[1]](*sys.argv[2:])
    except Failure as failure:
        unit.show_log()
        sys.exit(f"FAILED: {failure}")
