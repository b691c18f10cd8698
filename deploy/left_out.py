"""`left_out.py PARTS` prints the dependencies that an image does without, for uv's --excludes.

Every image has the `documents` part. PARTS names further ones of `tool.intarsia.parts`, between commas.
"""

import sys
import tomllib
from pathlib import Path

parts = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["intarsia"]["parts"]
wanted = {"documents", *sys.argv[1].replace(",", " ").split()}
if unknown := wanted - set(parts):
    sys.exit(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
if "openvino" in wanted:  # its models are exported from Torch's
    wanted.add("torch")
print("\n".join(package for name in parts if name not in wanted for package in parts[name]))
