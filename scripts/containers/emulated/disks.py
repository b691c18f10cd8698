"""The guest's three disks: its system with this checkout, Docker's layers, and the queues' data."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from scripts.containers import ROOT
from scripts.containers.emulated import roots, wheels
from scripts.containers.emulated.roots import DOCKER_BRIDGE, USER, cached, link_into, run, run_in, write

# Runs each line from the host as a command, and ends its output with its exit status.
CONSOLE = """exec <>/dev/virtio-ports/host >&0 2>&0
while echo "exit status $?" && read -r command; do sh -c "$command" </dev/null; done
"""
SERVICE = "[Unit]\n{}\n[Service]\nExecStart={}\nRestart=always\nRestartSec=2\n"
# Docker loads its own AppArmor profile.
UNUSED_SERVICES = "redis-server apparmor ldconfig modprobe@.service getty.target timers.target e2scrub_reap"
SYSTEM = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/resolv.conf": "",
    "etc/fstab": (
        "/dev/vdb /var/lib/docker ext4 noatime\n/dev/vdc /kept ext4 noatime\n"
        "/kept/volumes /var/lib/docker/volumes none bind\n"
    ),
    "etc/systemd/system.conf.d/slow.conf": "[Manager]\nDefaultTimeoutStartSec=1h\nShowStatus=no\n",
    "etc/systemd/system/console.service": SERVICE.format("After=docker.service", "sh /console.sh"),
    "etc/systemd/system/supplies.service": SERVICE.format("", "busybox httpd -f -h /supplies"),
    "console.sh": CONSOLE,
}


def gather(cache: Path) -> Path:
    """The guest's files, with all that it would otherwise download."""
    from testbed.tiny_models import tiny_checkpoint

    debian = cached(cache, roots.make_debian, roots.SUITE)
    root = cached(cache, roots.make_guest, debian, roots.GUEST_PACKAGES)
    supplies = {
        "base.tar": cached(cache, roots.make_base, debian, DOCKER_BRIDGE),
        "redis.tar": cached(cache, roots.make_redis, root),
        "fonts": cached(cache, roots.make_fonts, debian, root, roots.system_packages()),
        "wheels": cached(cache, wheels.make_wheels, wheels.requirements(cache)),
    }
    for name, path in supplies.items():
        link_into(path, root / "supplies" / name)
    run("rm", "-rf", root / "source", root / "model")
    shutil.copytree(tiny_checkpoint(), root / "model")
    run("chmod", "-R", "a+rX", root / "model")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (root / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, root / "source" / name)
    write(root, SYSTEM)
    run_in(root, "systemctl --quiet add-wants multi-user.target console supplies")
    run_in(root, f"systemctl --quiet mask {UNUSED_SERVICES}")
    install_as_a_tool(root)
    return root


def install_as_a_tool(root: Path) -> None:
    """As the manual does before its systemd unit, less the packages that the image leaves out."""
    from uv import find_uv_bin

    shutil.copy(find_uv_bin(), root / "usr/local/bin/uv")
    write(root, {"supplies/left-out.txt": wheels.left_out()})
    options = "--no-cache --no-index --find-links /supplies/wheels --excludes /supplies/left-out.txt"
    install = f"uv tool install -q {options} --compile-bytecode --reinstall-package intarsia"
    run_in(root, f"cd /source && {install} -c constraints.txt .", USER)


def make_disk(disk: Path, size: str, files: Path | None = None) -> None:
    disk.unlink(missing_ok=True)
    lazy = "lazy_itable_init=0,lazy_journal_init=1"  # or the guest would write its tables
    run(
        "mke2fs",
        "-q",
        "-t",
        "ext4",
        "-O",
        "^metadata_csum",
        "-E",
        lazy,
        *(["-d", files] if files else []),
        disk,
        size,
    )


def make_kept_disk(disk: Path) -> None:
    """QEMU notes a new cluster of a qcow2 file in its memory until the guest flushes. With clusters as small
    as the file system's blocks, killing QEMU thus loses appended blocks, as a drive's own cache does."""
    with tempfile.TemporaryDirectory(dir=disk.parent) as folder:
        (files := Path(folder, "files")).mkdir()
        (files / "volumes").mkdir()
        (files / "serve").mkdir()
        (files / "serve").chmod(0o777)
        make_disk(raw := Path(folder, "raw"), "2G", files)
        run("qemu-img", "convert", "-O", "qcow2", "-o", "cluster_size=4096", raw, disk)
