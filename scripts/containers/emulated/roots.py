"""Debian's files for the guest, the base image and the Redis image. The host makes each once, natively."""

import hashlib
import inspect
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from scripts.containers import ROOT

SUITE, PYTHON = "trixie", "3.13"
DOCKER_BRIDGE = "172.17.0.1"  # where a build reaches the guest, which serves /supplies there
USER = "someone"
GUEST_PACKAGES = (
    "linux-image-cloud-amd64 systemd-sysv udev dbus-user-session libpam-systemd apparmor iptables apt-utils "
    "docker.io docker-cli docker-buildx docker-compose busybox redis-server"
)


def run(*command: str | Path, **options: object) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, **options)


def run_in(root: Path, script: str, user: str = "root") -> None:
    home = "/root" if user == "root" else f"/home/{user}"
    variables = {
        "PATH": "/usr/local/bin:/usr/sbin:/usr/bin",
        "HOME": home,
        "SYSTEMD_LOG_LEVEL": "err",
        "DEBIAN_FRONTEND": "noninteractive",
    }
    run("chroot", f"--userspec={user}:{user}", root, "sh", "-euc", script, env=variables)


def write(root: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def cached(cache: Path, make: Callable[..., None], *arguments: object) -> Path:
    """The path that `make(path, *arguments)` fills, once for that function's code and those arguments."""
    name = make.__name__.removeprefix("make_")
    recipe = hashlib.sha256(repr([inspect.getsource(make), arguments]).encode()).hexdigest()[:10]
    path = cache / f"{name}-{recipe}"
    if not (done := path.with_suffix(".done")).exists():
        print(f"Making {path}", flush=True)
        run("rm", "-rf", "--one-file-system", "--", path, *cache.glob(f"{name}-*"))
        make(path, *arguments)
        done.touch()
    return path


def make_debian(root: Path, suite: str) -> None:
    run("debootstrap", "--variant=minbase", "--include=ca-certificates,python3-venv", suite, root)
    run_in(root, "apt-get clean")


def make_guest(root: Path, debian: Path, packages: str) -> None:
    run("cp", "-a", debian, root)
    write(root, {"usr/sbin/policy-rc.d": "#!/bin/sh\nexit 101\n"})  # so that no service starts on the host
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    options = "--yes --quiet --no-install-recommends -o Dpkg::Options::=--force-unsafe-io"
    run_in(root, f"apt-get update && apt-get install {options} {packages} && apt-get clean")
    run_in(root, f"useradd --create-home {USER}")


def make_fonts(folder: Path, debian: Path, guest: Path, packages: str) -> None:
    """An apt repository with what the Dockerfile adds to the base image."""
    run("cp", "-a", debian, scratch := folder.with_suffix(".scratch"))
    run_in(
        scratch, f"apt-get update && apt-get install -yq --download-only --no-install-recommends {packages}"
    )
    (guest / "tmp/fonts").mkdir(exist_ok=True)
    for path in scratch.glob("var/cache/apt/archives/*.deb"):
        path.rename(guest / "tmp/fonts" / path.name.replace("%3a", "."))
    # The guest would take minutes to decompress them, and to check four sums of each.
    repack = "for each in *.deb; do dpkg-deb -R $each in; dpkg-deb -Znone -b in $each; rm -r in; done"
    index = "apt-ftparchive --no-md5 --no-sha1 --no-sha512 packages . >Packages"
    run_in(guest, f"cd /tmp/fonts; {repack}; {index}")
    (guest / "tmp/fonts").rename(folder)
    shutil.rmtree(scratch)


def _pack(root: Path, archive: Path) -> None:
    unused = (
        "./var/lib/apt/lists/*",
        "./var/cache/apt/*",
        "./usr/share/doc",
        "./usr/share/locale",
        "./dev/*",
    )
    run(
        "tar",
        "-C",
        root,
        *(f"--exclude={each}" for each in (*unused, "./usr/share/man/*/*")),
        "-cf",
        archive,
        ".",
    )
    shutil.rmtree(root)


def make_base(archive: Path, debian: Path, host: str) -> None:
    """Stands in for Python's image. Its apt, pip and uv ask the guest for packages."""
    run("cp", "-a", debian, root := archive.with_suffix(".scratch"))
    sources = {
        "etc/apt/sources.list": f"deb [trusted=yes] http://{host}/fonts ./\n",
        "etc/apt/apt.conf.d/keep-nothing": 'Dir::Cache::pkgcache ""; Dir::Cache::srcpkgcache "";\n'
        'APT::Keep-Downloaded-Packages "false";\n',
        "etc/pip.conf": f"[global]\nno-index=true\nfind-links=http://{host}/wheels/\ntrusted-host={host}\n",
        "etc/uv/uv.toml": f'no-index = true\nfind-links = ["http://{host}/wheels/"]\n',
    }
    write(root, sources)
    _pack(root, archive)


def make_redis(archive: Path, guest: Path) -> None:
    """Stands in for Redis's Alpine image: the same user, and BusyBox for the shell and its tools."""
    script = r"""
        rm -rf /tmp/redis; mkdir -p /tmp/redis/etc /tmp/redis/bin; cd /tmp/redis
        programs="/usr/bin/busybox /usr/bin/redis-server /usr/bin/redis-cli"
        cp --parents --dereference $programs $(ldd $programs | grep -o '/[^ ]*\.so[.0-9]*' | sort -u) .
        for name in $(busybox --list); do ln -s /usr/bin/busybox bin/$name; done
        printf 'root:x:0:0::/:/bin/sh\nredis:x:999:1000::/data:/bin/sh\n' >etc/passwd
        printf 'root:x:0:\nredis:x:1000:\n' >etc/group
        install -d -o 999 -g 1000 data
    """
    run_in(guest, script)
    _pack(guest / "tmp/redis", archive)


def system_packages() -> str:
    """Those that the Dockerfile names."""
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    return re.findall(r"--no-install-recommends ([^$]+) \$", dockerfile)[0]


def link_into(source: Path, target: Path) -> None:
    """Hard links, which take no time and no room."""
    run("rm", "-rf", "--", target)
    target.parent.mkdir(parents=True, exist_ok=True)
    run("cp", "-al", source, target)
