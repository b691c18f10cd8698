"""Build the images, start the compose file and use it. Exits 0 only if every check held.

It needs Python, and Docker or Podman with its `compose` command. The stack gets a name, volumes, a port and
Redis servers of its own, and is removed afterwards. Other settings come from `.env`, as usual.

With --emulated it needs no engine, but root, an x86-64 Debian host with qemu-system-x86, qemu-utils and
debootstrap, and the Python that `./run install dev` makes. It also cuts the power, and runs the systemd unit.
"""

import argparse
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.containers import ROOT, Failure
from scripts.containers.checks import check_stack
from scripts.containers.compose import ENGINES, Compose, choose_engine, unused_gateway, write_override
from scripts.containers.emulated.host import check_emulated


def check_here(options: argparse.Namespace) -> str:
    [usual_base] = re.findall(r"^ARG BASE=(\S+)", (ROOT / "deploy" / "Dockerfile").read_text(), re.M)
    engine = choose_engine((options.engine,) if options.engine else ENGINES, options.base or usual_base)
    with tempfile.TemporaryDirectory() as folder:
        images = write_override(Path(folder, "images.yml"), options.base, options.redis_image)
        name, overrides = f"intarsia-check-{secrets.token_hex(4)}", [*map(Path.resolve, options.file), images]
        compose = Compose(engine, name, unused_gateway(), overrides)
        try:
            check_stack(compose, right_word="red")
        finally:
            compose("down", "--volumes", "--rmi=local", check=False)
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine", choices=ENGINES, help="default: the first that can run a container")
    parser.add_argument("--base", help="a Debian or Ubuntu image with Python 3.11 or later, to build on")
    parser.add_argument("--redis-image", help="an image with Redis 7 or later, whose user `redis` owns /data")
    parser.add_argument("--file", type=Path, action="append", default=[], help="a further compose file")
    group = parser.add_argument_group("in an emulated machine")
    group.add_argument("--emulated", action="store_true", help="use Docker in a QEMU guest with no network")
    group.add_argument("--cache", type=Path, default=ROOT / "build" / "emulated", help="default: %(default)s")
    group.add_argument("--keep-layers", action="store_true", help="use and keep Docker's build cache")
    options = parser.parse_args()
    if options.emulated and (options.engine or options.base or options.redis_image or options.file):
        parser.error("--emulated has its own engine, images and compose files")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stack or the guest is removed
    try:
        if options.emulated:
            check_emulated(options.cache.resolve(), options.keep_layers)
            print("PASSED in an emulated machine")
        else:
            print(f"PASSED with {check_here(options)}")
    except (Failure, subprocess.CalledProcessError) as failure:
        sys.exit(f"FAILED: {failure}")
    except KeyboardInterrupt:
        sys.exit("FAILED: interrupted")


if __name__ == "__main__":
    main()
