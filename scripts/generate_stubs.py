"""Regenerate the Python stubs from protos/, or with --check fail if they are stale."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("intarsia/v1")


def generate(out: Path) -> None:
    protos = sorted(str(PACKAGE / path.name) for path in (ROOT / "protos" / PACKAGE).glob("*.proto"))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for arguments in (
        [f"--python_out={out}", f"--mypy_out=quiet:{out}", *protos],
        [f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}", str(PACKAGE / "vision.proto")],
    ):
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *arguments]
        subprocess.run(command, cwd=ROOT / "protos", env=env, check=True)


def stubs_in(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / PACKAGE).glob("*_pb2*")}


def main() -> None:
    if "--check" not in sys.argv:
        generate(ROOT / "shared")
        return
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder))
        if stubs_in(Path(folder)) != stubs_in(ROOT / "shared"):
            sys.exit("The stubs are stale: run `python scripts/generate_stubs.py`.")


if __name__ == "__main__":
    main()
