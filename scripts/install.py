"""`install.py STAMP PART...` has uv install parts of the project into .venv, from constraints.txt.

A part is `base`, `all`, or an extra or an entry of `tool.intarsia.parts` in pyproject.toml.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(".venv")  # relative, since uv splits the path of a constraints file at spaces
PYTHON, PINS = VENV / "bin/python", VENV / "pins.txt"
PIP = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PARTS, EXTRAS = PYPROJECT["tool"]["intarsia"]["parts"], PYPROJECT["project"]["optional-dependencies"]


def succeeds(*command: str | Path) -> bool:
    """Shows the command's output, less uv's list of packages. It keeps the lock if we are killed."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True, errors="replace", close_fds=False) as process:
        sys.stderr.writelines(line for line in process.stdout if not line.startswith((" + ", " - ", " ~ ")))
    return process.returncode == 0


def output(*command: str | Path) -> str:
    done = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True)
    return done.stdout if done and done.returncode == 0 else ""


def read(name: str) -> str:
    return (VENV / name).read_text() if (VENV / name).exists() else ""


def packages(name: str = "*") -> list[Path]:
    return sorted(VENV.glob(f"lib/python*/site-packages/{name}-*.dist-info"))


def torch_version() -> str:
    return "".join(path.stem.partition("-")[2] for path in packages("torch"))


def uv(*arguments: str) -> bool:
    program = shutil.which("uv") or VENV / "bin/uv"
    found = shutil.which(program) or succeeds(*PIP, "install", "-q", "--no-compile", "-c", PINS, "uv")
    options = ["--python", PYTHON, "--constraint", PINS, "--build-constraint", PINS]
    return bool(found) and succeeds(program, "pip", "install", *options, *arguments)


def install(*arguments: str) -> bool:
    """uv is several times quicker than pip, but reads none of its settings, such as an index or a proxy."""
    for_pip = not shutil.which("uv") and re.search(r"\.(index-url|no-index)=", output(*PIP, "config", "list"))
    if not for_pip and uv(*arguments):
        return True
    return succeeds(*PIP, "install", "-q", "--no-compile", "--retries=1", "-c", PINS, *arguments)


def cuda_build() -> str | None:
    """uv's name for the Torch that fits the NVIDIA GPU: empty for the usual build, and None with no GPU."""
    card = output("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    if not (found := re.match(r"(\d+)[\d.]*, (\d+\.\d)", card)):
        return "" if Path("/dev/nvidiactl").exists() else None
    # CUDA 12.6 is the last with kernels for a card before Turing, and CUDA 13 came with driver 580.
    return "cu126" if float(found[2]) < 7.5 else "auto" if int(found[1]) < 580 else ""


def install_torch() -> bool:
    build = cuda_build()
    if build is None and sys.platform == "linux":  # where the usual build brings gigabytes of CUDA libraries
        on_disk = [*PIP, "install", "--no-compile", "--no-index", "--no-deps", "-c", PINS, "torch"]
        if not (done := bool(output(*on_disk)) or uv("--torch-backend=cpu", "--no-deps", "torch")):
            print(f"No CPU build was found. Any will do, as from `{ROOT / PYTHON} -m pip install torch`")
    elif not (done := bool(build) and uv(f"--torch-backend={build}", "torch")) or "+cpu" in torch_version():
        if build:
            print("No PyTorch for this card and driver was found, so the GPU cannot be used")
        done = install("torch")
    if done:
        (VENV / "our-torch").write_text(torch_version())
    return done


def requirements(part: str) -> list[str]:
    if part in EXTRAS:
        tensorrt = "tensorrt-cu12" if cuda_build() else "tensorrt"
        return [each.replace("tensorrt", tensorrt) for each in EXTRAS[part]]
    part_of = {package: name for name, listed in PARTS.items() for package in listed}
    wanted = PYPROJECT["project"]["dependencies"]
    return [each for each in wanted if part_of.get(re.split(r"[^\w.-]", each)[0], "base") == part]


def install_part(part: str) -> bool:
    # A stopped installer can leave a package half written, and would then take it for installed.
    for path in packages():
        if (whole := read("installed-before").split()) and path.name not in whole:
            shutil.rmtree(path)
    (VENV / "draft").write_text(" ".join(path.name for path in packages()))
    (VENV / "draft").rename(VENV / "installed-before")
    pins = Path("constraints.txt").read_text()
    pins += "".join(f"tensorrt-cu12{pin}\n" for pin in re.findall(r"(?m)^tensorrt(==.*)", pins))
    if has_own_torch := torch_version() not in ("", read("our-torch")):  # such as a vendor's build
        pins = re.sub(r"(?m)^(torch|triton)==.*\n", "", pins) + f"torch=={torch_version()}\n"
    PINS.write_text(pins)
    done = (part != "torch" or has_own_torch or install_torch()) and install(*requirements(part))
    done = done and (part != "base" or install("--no-deps", "--editable", "."))
    if done or " ".join(path.name for path in packages()) == read("installed-before"):
        (VENV / "installed-before").unlink()  # or a package that the user then adds would be forgotten too
    return done


def make_venv() -> None:
    """Keeps a sound environment, which may be the user's own. One that was moved is not sound."""
    if not PYTHON.exists() or read("installed-in") not in ("", str(ROOT)):
        print("Making .venv")
        (VENV / "installed-in").write_text("unfinished")
        for path in set(VENV.iterdir()) - {VENV / "installed-in", VENV / "lock"}:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        # Debian's Python can make no environment without a further package, but uv can.
        with_uv = ["uv", "venv", "--allow-existing", "--seed", "--python", sys.executable, VENV]
        if not (succeeds(sys.executable, "-m", "venv", VENV) or (shutil.which("uv") and succeeds(*with_uv))):
            sys.exit("intarsia: cannot make .venv; install your system's python3-venv package, or uv")
    elif not packages("pip"):
        output(PYTHON, "-m", "ensurepip")
    for hook in VENV.glob("lib/python*/site-packages/intarsia_install_on_import.*"):  # an earlier release's
        hook.unlink()
    (VENV / "installed-in").write_text(str(ROOT))


def main(stamp: str, *names: str) -> None:
    if unknown := set(names) - set(known := ["base", *PARTS, "all", *EXTRAS]):
        sys.exit(f"intarsia: there is no part {unknown.pop()}; choose from {', '.join(known)}")
    make_venv()
    # With a GPU the default job runs on Torch, so the base is not whole without it. TensorRT needs Turing.
    build = None if read("installed-base") == stamp else cuda_build()
    parts = ["base", *{None: [], "cu126": ["torch"]}.get(build, ["torch", "tensorrt"])]
    for name in names:  # OpenVINO's models are exported from Torch's, and Transformers runs on it
        before = {"all": PARTS, "dev": PARTS, "openvino": ["torch"], "transformers": ["torch"]}
        parts += [*before.get(name, []), name]
    for part in dict.fromkeys(parts):
        if part != "all" and read(f"installed-{part}") != stamp:
            print(f"Installing Intarsia's {part} packages")
            if not install_part(part):
                if part == "tensorrt" and part not in names:
                    print("TensorRT did not install, so the vision tower will run on Torch")
                    continue
                sys.exit(f"intarsia: cannot install the {part} packages, for the reason above")
            if part != "base" or build is None:
                (VENV / f"installed-{part}").write_text(stamp)
    if build is not None:
        (VENV / "installed-base").write_text(stamp)


if __name__ == "__main__":
    sys.stdout = sys.stderr
    try:
        os.chdir(ROOT)
        VENV.mkdir(exist_ok=True)
        os.set_inheritable(lock := os.open(VENV / "lock", os.O_CREAT | os.O_WRONLY, 0o666), True)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another command's installation")
            fcntl.flock(lock, fcntl.LOCK_EX)
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"intarsia: cannot set up {ROOT / VENV}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
