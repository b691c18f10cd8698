"""scripts/check_install.py goes further, and installs the wheel."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT

PACKAGES = [path.parent for path in ROOT.glob("[a-z]*/intarsia*/__init__.py")]


def test_every_package_is_listed_for_the_wheel_and_the_image():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    packages = {package.relative_to(ROOT).as_posix() for package in PACKAGES}
    assert set(build["targets"]["wheel"]["packages"]) == packages
    assert {f"!{package.parent.name}" for package in PACKAGES} <= {
        *(ROOT / ".dockerignore").read_text().split()
    }


def test_a_wheel_built_from_the_images_context_holds_every_file(tmp_path):
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    [built] = tmp_path.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(built) as wheel:
        names = set(wheel.namelist())
    wanted = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*.*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert {name for name in names if not name.startswith("intarsia-")} == wanted
    assert {
        "intarsia/py.typed",
        "intarsia/queue/scripts/claim.lua",
        "intarsia_gateway/playground/app.js",
    } <= names
    protos = {name.partition(".data/data/share/intarsia/")[2] for name in names} - {""}
    assert protos == {path.relative_to(ROOT).as_posix() for path in ROOT.glob("protos/**/*.proto")}


def test_what_the_source_imports_is_declared_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines
    ]
    required = [Requirement(line) for line in project["dependencies"] + extras]
    assert [each.name for each in required if ">=" not in str(each.specifier)] == []
    imported = set()
    for node in (
        n for package in PACKAGES for p in package.rglob("*.py") for n in ast.walk(ast.parse(p.read_text()))
    ):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    brought_by_others = {"pydantic_core", "triton", "torch_xmlir"}
    imported -= {
        *sys.stdlib_module_names,
        *(package.name for package in PACKAGES),
        *brought_by_others,
    }
    declared, providers = {canonicalize_name(each.name) for each in required}, packages_distributions()
    assert {
        name for name in imported if not declared & {*map(canonicalize_name, providers.get(name, [name]))}
    } == set()
