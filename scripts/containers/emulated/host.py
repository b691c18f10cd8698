"""The host's side of the emulated check: two boots, with a power cut between them."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from scripts.containers import Failure
from scripts.containers.emulated.disks import gather, make_disk, make_kept_disk
from scripts.containers.emulated.guest import Guest

PROGRAMS = ("qemu-system-x86_64", "qemu-img", "debootstrap", "mke2fs", "chroot", "git")
STEP = "cd /source && python3 -u -m scripts.containers.emulated.steps"
JOBS_BEFORE_THE_CUT = 20


def acknowledged_jobs(guest: Guest) -> Iterator[str]:
    for line in guest.lines(f"{STEP} write"):
        if re.fullmatch(r"\w+:job_\w+", line):
            yield line
        else:
            print(line, flush=True)


def check_emulated(cache: Path, keep_layers: bool) -> None:
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise Failure(f"--emulated needs {', '.join(missing)}")
    if os.geteuid():
        raise Failure("--emulated needs root, for debootstrap and chroot")
    cache.mkdir(parents=True, exist_ok=True)
    root = gather(cache)
    system, layers, kept = cache / "system.raw", cache / "layers.raw", cache / "kept.qcow2"
    try:
        make_disk(system, "6G", root)
        make_kept_disk(kept)
        if not (keep_layers and layers.exists()):
            make_disk(layers, "12G")
        with Guest(root, cache) as guest:
            guest.wait_for_boot()
            try:
                guest.run(f"{STEP} stack")
                guest.run(f"{STEP} unit")
            finally:
                guest.run("sync")  # Docker's own files are not under test
            acknowledged = list(islice(acknowledged_jobs(guest), JOBS_BEFORE_THE_CUT))
        with Guest(root, cache) as guest:
            guest.wait_for_boot()
            guest.run(f"{STEP} recover {' '.join(acknowledged)}")
    finally:
        for disk in (system, kept) if keep_layers else (system, kept, layers):
            disk.unlink(missing_ok=True)
